"""For the tests that run beside the real FlashMLA and FlashInfer."""

import pytest
import torch

from mixed_mla.bench import peers
from mixed_mla.testing import relative_error


def original(name):
    if not torch.cuda.is_available() or (module := peers.find(name)) is None:
        pytest.skip(f"needs {name} on a GPU")
    return module


def clean(problem):
    """The originals read whole pages, and every entry of a table."""
    data = problem.cache.data.view(torch.uint8)
    data[(data == 0xFF).all(-1)] = 0
    if problem.layout.kind == "paged":
        problem.layout.tensors[1].clamp_(max=len(data) - 1)
    return problem


def assert_agree(got, want, tolerance=1e-2):
    """Of two `(out, lse)`. Each may be our own tolerance away from float64."""
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    assert max(map(relative_error, got[0], want[0])) < tolerance
    torch.testing.assert_close(got[1], want[1], atol=1e-2, rtol=0)
