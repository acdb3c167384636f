"""The kernel that copies a step's pages out of SGLang's table. It needs Triton, and no SGLang."""

from types import SimpleNamespace

import pytest
import torch

interpreter = pytest.importorskip("triton.runtime.interpreter")

from mixed_mla.integrations.sglang import tables  # noqa: E402

POSITIONS = 18432  # more than all of a request's blocks copy at once, with pages of one token


@pytest.fixture
def place(monkeypatch):
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(tables, "_fill", interpreter.InterpretedFunction(tables._fill.fn))
    return "cpu"


def batch(rows, lengths, place, on_host=True):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    given = {
        "req_pool_indices": torch.tensor(rows, dtype=torch.int64, device=place),
        "seq_lens": lengths.to(place),
    }
    return SimpleNamespace(batch_size=len(rows), seq_lens_cpu=lengths if on_host else None, **given)


def shuffled(span, place):
    """Four rows of slots, in runs of `span`."""
    runs = torch.randperm(4 * POSITIONS // span).view(4, -1, 1)
    return (runs * span + torch.arange(span)).view(4, -1).to(place, torch.int32)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(
    ("page", "shard", "shards"), [(1, 0, 1), (64, 0, 1), (1, 1, 2), (16, 0, 4), (16, 3, 4)]
)
def test_a_layout_names_a_shards_slots_in_order(place, page, shard, shards, on_host):
    slots, rows, lengths = shuffled(page * shards, place), [2, 0, 3, 1], [0, 62, 63, POSITIONS - 2]
    layout = tables.Tables(slots, page, shard, shards).for_one_step(batch(rows, lengths, place, on_host), 2)
    for request, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        seen = slots[row, : length + 2]
        named = (layout.table[request, :, None] * page + torch.arange(page, device=place)).flatten()
        assert torch.equal(named[: layout.lengths[request]], seen[seen % shards == shard] // shards)


@pytest.mark.parametrize("page", [1, 16])
def test_a_branch_has_its_requests_full_pages_and_then_its_own(place, page):
    slots, rows, lengths, fork = shuffled(page, place), [2, 0, 3], [1, 32, 46], tables.Fork(3, 4)
    made = tables.Tables(slots, page, fork=fork)
    made.reserve(4)
    for make in made.for_one_step, made.for_graph:
        layout = make(batch(rows, lengths, place), 3)
        assert layout.lengths.tolist() == [length + 3 for length in lengths for _ in range(fork.branches)]
        for row, length, branches in zip(rows, lengths, layout.table.split(fork.branches), strict=True):
            pages, full = (slots[row, ::page] // page).tolist(), length // page
            room, used = (-(-(length + drafts) // page) - full for drafts in (fork.depth, 3))
            for number, table in enumerate(branches.tolist()):
                assert table[: full + used] == pages[:full] + pages[full + number * room :][:used]


def test_a_graphs_layout_stays_in_place_and_apart_from_eager_steps(place):
    made = tables.Tables(slots := shuffled(1, place), 1)
    made.reserve(4)
    captured = made.for_graph(batch([0, 0], [1, 1], place), 0)
    made.for_graph(batch([3, 1, 2], [5, 9, 7], place), 0)
    made.for_one_step(batch([2, 2], [3, 3], place), 0)
    assert captured.lengths.tolist() == [5, 9]
    assert torch.equal(captured.table[1, :9], slots[1, :9])


def test_an_idle_step_has_no_requests(place):
    assert len(tables.Tables(shuffled(1, place), 1).for_one_step(batch([], [], place), 0).table) == 0
