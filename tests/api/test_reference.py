"""What the other tests rest on: the reference, the problems and the error measure."""

import pytest
import torch
from support import every_format, every_layout

from mixed_mla import reference
from mixed_mla.testing import make_problem, relative_error


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_equals_torchs_attention(causal):
    q, keys = torch.randn(3, 4, 576).double(), torch.randn(20, 576).double()
    out, lse = reference.attend(q, keys, 0.135, causal)
    for i, seen in enumerate([18, 19, 20] if causal else [20] * 3):
        own = keys[:seen]
        want = torch.nn.functional.scaled_dot_product_attention(q[i], own, own[:, :512], scale=0.135)
        torch.testing.assert_close(out[i], want)
        torch.testing.assert_close(lse[i], (0.135 * q[i] @ own.T).exp().sum(1).log())


@every_format
@every_layout
def test_the_reference_finds_the_slots_that_a_layout_was_made_from(format, layout):
    q_len = 2 if layout == "sparse" else [2, 1, 3]
    p = make_problem(format, [70, 0, 2], layout=layout, page_size=4, heads=2, q_len=q_len)
    out, lse = reference.decode(p.q, p.cache, p.layout, softmax_scale=p.softmax_scale, q_indptr=p.q_indptr)
    torch.testing.assert_close(list(zip(p.split(out), p.split(lse), strict=True)), list(p.expected()))


def test_a_problem_made_on_a_device_is_solved_there(target):
    problem = make_problem("mxfp4", [70, 0], layout="paged", device=target.device)
    out = problem.decode(backend=target.backend)
    assert problem.error(out) <= 5e-3 < problem.error(out * 1.02)


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [([3, 5], [3, 4], 0.2), ([0], [0], 0), ([1e-9], [0], torch.inf), ([torch.nan], [1], torch.inf)],
)
def test_relative_error_forgives_neither_nan_nor_a_missed_zero(got, want, error):
    assert relative_error(torch.tensor(got), torch.tensor(want)) == pytest.approx(error)
