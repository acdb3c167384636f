"""The fixtures that run each test on every back end and device at hand."""

import os
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("support")

from support import EMULATED, HOST, INTERPRETED, Target  # noqa: E402

from mixed_mla import dispatch  # noqa: E402

MARKS = {
    "large": "takes gigabytes of address space, or tens of thousands of requests",
    "compiles": "runs torch.compile",
}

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


def available_targets(config: pytest.Config) -> list[Target]:
    devices = [torch.device("cpu"), *([torch.device("cuda", 0)] if torch.cuda.is_available() else [])]
    return [
        Target(name, device)
        for name in dispatch.BACKENDS
        for device in devices
        if dispatch.load(name).unavailable(device) is None
    ]


def pytest_addoption(parser):
    parser.addoption("--backend", choices=dispatch.BACKENDS, help="test this back end alone")
    parser.addoption("--emulate", action="store_true", help="run a GPU back end's kernels on the CPU")


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    wanted = config.getoption("backend")
    config.targets = [target for target in available_targets(config) if wanted in (None, target.backend)]
    if config.getoption("emulate"):
        config.targets = [INTERPRETED if wanted == "triton" else EMULATED]
    if not config.targets:
        raise pytest.UsageError(f"Back end {wanted!r} is not available here. `mixed-mla info` says why.")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.targets, ids=str, indirect=True)


@pytest.fixture
def target(request):
    """Each back end in turn, on each device that it serves."""
    stand_in = {EMULATED: "emulator", INTERPRETED: "interpreter"}.get(request.param)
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
    loader = {"hopper": "hopper.driver", "triton": "triton.jit"}[gpu.backend]
    load = import_module(f"mixed_mla.backends.{loader}").load
    dispatch.prepare.cache_clear()
    load.cache_clear()
    return lambda: load.cache_info().misses


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)
