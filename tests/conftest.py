"""The fixtures that run each test on every back end and device at hand."""

import os
import shutil
from collections import defaultdict
from contextlib import nullcontext
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("support")

from support import AMD, EMULATED, HOST, INTERPRETED, Target, has_amd_emulator  # noqa: E402

from mixed_mla.runtime import dispatch  # noqa: E402

MARKS = {
    "large": "takes gigabytes of address space, or tens of thousands of requests",
    "compiles": "runs torch.compile",
    "emulated": "takes how many of its cases each emulator runs by default: a count, or None for all",
}
# With no card, the GPU back ends run so many cases of each test on the CPU. Triton's is the slower way.
EMULATED_CASES = {EMULATED: 2, INTERPRETED: 1, AMD: 1}

torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # examples are small already, and shrinking holds a GPU for long
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def available_targets() -> list[Target]:
    devices = [torch.device("cpu"), *([torch.device("cuda", 0)] if torch.cuda.is_available() else [])]
    return [
        Target(name, device)
        for name in dispatch.BACKENDS
        for device in devices
        if dispatch.load(name).unavailable(device) is None
    ]


def emulators() -> list[Target]:
    needs = {EMULATED: shutil.which("g++"), INTERPRETED: find_spec("triton"), AMD: has_amd_emulator()}
    return [target for target, found in needs.items() if found]


def pytest_addoption(parser):
    parser.addoption("--backend", choices=dispatch.BACKENDS, help="test this back end alone")
    parser.addoption("--emulate", action="store_true", help="run every case on the GPU back ends' emulators")


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    wanted = config.getoption("backend")
    targets = [] if config.getoption("emulate") else available_targets()
    targets += [x for x in emulators() if x.backend not in (target.backend for target in targets)]
    config.targets = [target for target in targets if wanted in (None, target.backend)]
    if not config.targets:
        raise pytest.UsageError(f"Back end {wanted!r} is not available here. `mixed-mla info` says why.")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.targets, ids=str, indirect=True)


def emulated_cases(item, target):
    if {"large", "compiles", "gpu"} & {*item.keywords, *item.fixturenames}:
        return 0
    if item.config.getoption("emulate"):
        return None
    mark = item.get_closest_marker("emulated")
    return mark.args[0] if mark else EMULATED_CASES[target]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a sample of each test's emulated cases, chosen by their names alone."""
    cases = defaultdict(list)
    for item in items:
        if (
            target := item.callspec.params.get("target") if hasattr(item, "callspec") else None
        ) in EMULATED_CASES:
            cases[item.function, target].append(item)
    left_out = set()
    for (_, target), own in cases.items():
        if (count := emulated_cases(own[0], target)) is not None:
            left_out.update(sorted(own, key=lambda item: sha256(item.name.encode()).digest())[count:])
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """cdna4 serves only some calls. tests/backends/cdna4 holds it to which."""
    try:
        return (yield)
    except (ValueError, AssertionError) as error:  # the second, where a test expects another message
        if "target" in item.fixturenames and "backend='cdna4' cannot run this call" in str(error):
            pytest.skip("cdna4 declines it")
        raise


@pytest.fixture
def target(request):
    """Each back end in turn, on each device that it serves."""
    stand_in = {EMULATED: "emulator", INTERPRETED: "interpreter", AMD: "amd"}.get(request.param)
    with import_module(stand_in).Card().plugged_in() if stand_in else nullcontext():
        yield request.param
    if request.param.on_gpu and request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()  # other workers share the card


@pytest.fixture
def device():
    """For the interfaces that take no back end: where one would run them."""
    return Target("default", torch.device("cuda", 0)) if torch.cuda.is_available() else HOST


@pytest.fixture
def gpu(target):
    if not target.on_gpu:
        pytest.skip("needs a GPU")
    return target


@pytest.fixture
def pooled_gpu(gpu):
    """Graphs and memory statistics need torch's caching allocator, which a memory checker's run turns off."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        pytest.skip("needs torch's caching allocator")
    return gpu


@pytest.fixture
def kernels_loaded(gpu):
    """A function that counts the kernels loaded since the test began, with none loaded before."""
    loader = {"hopper": "cuda.driver", "triton": "triton.jit", "cdna4": "triton.jit"}[gpu.backend]
    load = import_module(f"mixed_mla.backends.{loader}").load
    dispatch.forget()
    load.cache_clear()
    return lambda: load.cache_info().misses


@pytest.fixture
def short_stretches(target, monkeypatch):
    """A GPU back end starts its sums afresh after each 128 tokens, as it does in a very long request."""
    if target.backend in ("cpu", "cdna4"):
        pytest.skip(f"the {target.backend} back end has no stretches")
    module = {"hopper": "hopper.arguments", "triton": "triton.plan"}[target.backend]
    monkeypatch.setattr(f"mixed_mla.backends.{module}.STRETCH", 128)
    dispatch.forget()
    yield
    dispatch.forget()


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)
