"""What each metadata buffer was filled for: some options go there, and never to the decode call."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._checks import refuse

_notes = WeakIdKeyDictionary()  # by storage and then by offset, so that a buffer's views find its note
notes_required = False  # set where callers may hold aiter's own metadata call, which leaves no note


def unsupported(num_heads_k: int, topk: int, is_cp_round_robin: bool, mla_version: int) -> dict[str, bool]:
    """The options that change the result, each with whether it is in use."""
    return {
        "num_heads_k": num_heads_k != 1,
        "topk": topk >= 0,
        "is_cp_round_robin": bool(is_cp_round_robin),
        "mla_version": int(mla_version) != 0,  # 1 is DeepSeek-V4's operation, 512 wide
    }


def note(buffer: Tensor, is_causal: bool, unsupported: dict[str, bool]) -> None:
    _notes.setdefault(buffer.untyped_storage(), {})[buffer.storage_offset()] = bool(is_causal), unsupported


def check(buffer: Tensor, causal: bool, max_seqlen_q: int) -> None:
    if (found := _notes.get(buffer.untyped_storage(), {}).get(buffer.storage_offset())) is None:
        if notes_required:
            raise RuntimeError(
                "work_meta_data was not filled by aiter.get_mla_metadata_v1 since install('aiter'), so it "
                "may hold options that change the result. Call install before importing from aiter."
            )
        return
    is_causal, unsupported = found
    refuse(**unsupported)
    if max_seqlen_q > 1 and is_causal != causal:
        raise ValueError(f"causal is {causal}, but work_meta_data was made with is_causal={is_causal}.")
