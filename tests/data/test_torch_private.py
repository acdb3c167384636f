"""Torch's private names stand in one module, and each has a public way round it."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import mixed_mla
from mixed_mla.data import torch_private


@pytest.fixture(params=["private", "public"])
def way(request):
    """The module, or a copy of it that found none of the names."""
    if request.param == "private":
        return torch_private
    with mock.patch("operator.attrgetter", lambda path: lambda owner: getattr(object(), path)):
        return SimpleNamespace(**runpy.run_path(torch_private.__file__))


def test_no_other_module_names_one():
    pattern = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|\._(forward_\w*hooks|global_\w+|version|current_level|modules)\b"
    )
    sources = Path(mixed_mla.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if pattern.search(path.read_text("utf-8"))] == ["torch_private.py"]


def test_a_tensor_is_made_as_asked(way, device):
    made = way.tensor_maker(device.device)((2, 3), (4, 1), torch.float16)
    assert (made.shape, made.stride(), made.dtype, made.device) == (
        (2, 3),
        (4, 1),
        torch.float16,
        device.device,
    )


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_hooks_are_seen_while_they_last(way, kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}")(print):
        assert way.has_forward_hooks(module) and not way.has_global_forward_hooks()
    with getattr(torch.nn.modules.module, f"register_module_{kind}")(print):
        assert way.has_global_forward_hooks() and not way.has_forward_hooks(module)
    assert not way.has_global_forward_hooks()


def test_a_change_in_place_gives_another_version(way):
    tensor = torch.zeros(1)
    assert way.version_of(tensor) != way.version_of(tensor.add_(1))


def test_forward_mode_is_seen_while_it_lasts(way):
    with forward_ad.dual_level():
        assert way.in_forward_mode()
    assert not way.in_forward_mode()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_sm_is_occupied_by_work_on_the_current_stream(way):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        way.occupy_sm(1 << 28)
    assert not stream.query()
    stream.synchronize()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_device_the_stream_and_raw_memory(way):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert way.current_stream(way.current_device()) == stream.cuda_stream and not way.is_capturing()
    before = torch.cuda.memory_allocated()
    address = way.allocate(4096, stream.cuda_stream)
    during = torch.cuda.memory_allocated()
    way.free(address)
    assert during - torch.cuda.memory_allocated() == during - before == 4096
