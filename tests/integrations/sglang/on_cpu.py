"""Lets SGLang's ordinary wheel run with no GPU, by sending it to its own torch and Triton code."""

from functools import wraps
from unittest import mock

import torch
from triton.runtime import interpreter


def admit_fp4():
    """SGLang refuses that pool to any device but a card."""
    from sglang.srt.mem_cache import kv_cache_configurator
    from sglang.srt.model_executor import pool_configurator
    from sglang.srt.server_args import ServerArgs

    for module in kv_cache_configurator, pool_configurator:
        module.is_float4_e2m1fn_x2 = lambda dtype: dtype == torch.float4_e2m1fn_x2
    if hasattr(ServerArgs, "_handle_kv4_compatibility"):
        ServerArgs._handle_kv4_compatibility = lambda args: None
    else:
        from sglang.srt.arg_groups import kv_cache_hook

        kv_cache_hook.handle_kv4_compatibility = wraps(kv_cache_hook.handle_kv4_compatibility)(
            lambda args: None
        )


def prepare():
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.rotary_embedding import base
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPoolFP4
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha
    from sglang.srt.speculative import eagle_utils

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor  # numpy 2.4 refuses Triton 3.6's way to read a loop's bound
    parallel_state.is_cuda = lambda: True  # only to admit a sharded cache
    group = parallel_state.GroupCoordinator  # it wraps these two in operators that only a GPU has
    group.reduce_scatter_tensor = group._reduce_scatter_tensor
    group.all_gather_into_tensor = group._all_gather_into_tensor
    prefill = forward_mha.DeepseekMHAForwardMixin  # only its GPU's branch writes a sharded cache correctly
    prefill._set_mla_kv_buffer = mock.patch.object(forward_mha, "_is_cuda", True)(prefill._set_mla_kv_buffer)
    base._is_cpu = True  # else it asks vLLM for a kernel
    for module in cache_locs, spec_tree, eagle_utils:
        module._is_xpu = True  # picks the Triton kernels that place, build and verify drafts
    # Its plain torch back end can only prefill over the cache as it is.
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)
    # It also asks for values, which the FP4 pool does not decode: the back ends of a card slice the keys.
    MLATokenToKVPoolFP4.get_value_buffer = lambda x, layer: x.get_key_buffer(layer)[..., : x.kv_lora_rank]
    admit_fp4()
    torch.tensor = lambda *data, pin_memory=False, tensor=torch.tensor, **more: tensor(*data, **more)
    torch.cuda.synchronize = lambda *_: None  # it waits for a card after it shares weights with a draft model
