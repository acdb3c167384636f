"""mixed-mla as vLLM's MLA decode back end: `vllm serve MODEL --attention-backend MIXED_MLA`.

vLLM runs `register` in each of its processes, whatever its version and its flags. So that only adds names,
and the rest is imported once ours is chosen. Nothing here is for other callers.
"""

from typing import Any

import torch

from ..rotation import ROTATED

__all__: list[str] = []

NAME = "MIXED_MLA"
RELEASES = ("0.26", "0.35", "0.36")  # those that the tests have run on


class _Bytes:
    """A type of cache that is only bytes to vLLM, and for which it quantizes nothing."""

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.NONE


def _register_caches() -> None:
    """Every other back end lists the types that it reads, and so refuses these."""
    from vllm.config import cache

    if hasattr(cache, "register_kv_cache_dtype"):  # 0.26 has a closed list
        for name in ROTATED:
            cache.register_kv_cache_dtype(name)(type(name, (_Bytes,), {"name": name}))


def register() -> Any:
    """Adds our name to vLLM's back ends, and returns its member. `CUSTOM` stays free for other plug-ins."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends
    except ImportError:  # such a release refuses the name by itself
        return None
    if NAME not in backends.__members__:
        path = f"{__name__}.Backend"
        member = object.__new__(backends)  # 0.26 has no call for this
        # A spawned process unpickles its configuration before it loads any plug-in.
        vars(member).update(_name_=NAME, _value_=path, __reduce_ex__=lambda protocol: (register, ()))
        setattr(backends, NAME, member)
        backends._member_map_[NAME] = backends._value2member_map_[path] = member
        backends._member_names_.append(NAME)
        _register_caches()
    return backends[NAME]


def __getattr__(name: str) -> type:
    """`Backend` is the class for the model that is being loaded: vLLM wants dense and sparse ones apart."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise RuntimeError(
            f"mixed-mla is tested with vLLM {', '.join(RELEASES)}, and this is {vllm.__version__}, whose "
            f"cache or batches may differ. Install one of those, or leave out --attention-backend {NAME}."
        )
    from vllm.config import get_current_vllm_config_or_none

    from . import dense, sparse

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return sparse.Backend if model and getattr(model.hf_text_config, "index_topk", None) else dense.Backend
