"""The attention back end: decode steps, and drafts. SGLang pairs it with one for prefill."""

import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS as TAKE_PAIRS
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_utils import TreeMaskMode
from torch import Tensor

from ... import Paged, decode
from . import startup
from .arguments import NAME, branches, resolved, scales_by_position
from .pool import Pool
from .tables import Fork, Tables


def _pairs_are_safe(config: Any, args: Any) -> bool:
    """Whether SGLang may keep latent and rotary parts apart, which spares two concatenations a layer."""
    drafter = args.speculative_draft_attention_backend  # it is handed the same form as we are
    return drafter in (None, *TAKE_PAIRS) and not scales_by_position(config)


def _parts(
    first: Tensor, rotary: Tensor | None, view: Callable[[Tensor], Tensor]
) -> Tensor | tuple[Tensor, Tensor]:
    """A rotary part of no values is left out, so that its strides cannot ask for another kernel."""
    return view(first) if rotary is None or not rotary.shape[-1] else (view(first), view(rotary))


class Backend(AttentionBackend):
    """In a draft model, `drafted` counts a step's token and those before it, which `seq_lens` leaves out."""

    needs_cpu_seq_lens = False  # so SGLang need not wait for the device between steps
    verify_mask = None

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        args, parallel = resolved(runner.server_args), get_parallel()
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.caches = startup.caches(runner)
        self.rotation = self.token_to_kv_pool.rotation if isinstance(self.token_to_kv_pool, Pool) else None
        startup.compile_kernels(runner, next(iter(self.caches.values())), runner.dtype)
        self.drafted, self.drafts = drafted, args.speculative_num_draft_tokens
        self.sharded = parallel.attn_dcp_size > 1
        slots = runner.req_to_token_pool.req_to_token
        fork = Fork(branches(args), args.speculative_num_steps) if drafted else None
        self.tables = Tables(
            slots, self.token_to_kv_pool.page_size, parallel.attn_dcp_rank, parallel.attn_dcp_size, fork
        )
        self.forward_metadata: Paged | None = None
        self.trees: Tensor | None = None
        if args.speculative_algorithm and not runner.is_draft_worker:
            # SGLang writes each step's masks here, for chains too. Its own would span every whole context.
            masks = slots.new_ones(len(slots), self.drafts, self.drafts, dtype=torch.bool)
            self.trees = masks if branches(args) > 1 else None
            self.verify_mask = VerifyMask(
                masks.view(-1), TreeMaskMode.QLEN_ONLY, len(masks), branches(args) > 1
            )
        if NAME not in TAKE_PAIRS and _pairs_are_safe(runner.model_config, args):
            TAKE_PAIRS.append(NAME)

    def _ahead(self, batch: Any) -> int:
        """Tokens that a request has beyond `seq_lens`, once the step has written its own."""
        return self.drafts if batch.forward_mode.is_target_verify() else self.drafted

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self.tables.for_one_step(forward_batch, self._ahead(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.tables.reserve(max_bs)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self.forward_metadata = self.tables.for_graph(forward_batch, self._ahead(forward_batch))

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A layout does not depend on what was drafted, and a mask is read where SGLang wrote it."""

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """q is `[tokens, heads, width]`, and k `[tokens, 1, width]`. Any other keyword is an error."""
        pool, cache, layout = self.token_to_kv_pool, self.caches[layer.layer_id], self.forward_metadata
        assert layout is not None
        if pool.layer_transfer_counter is not None:
            pool.get_key_buffer(layer.layer_id)  # waits until the layer is back from the host's cache
        if self.rotation:
            q, q_rope = self.rotation.queries(q, q_rope), None
        new: tuple[Tensor | tuple[Tensor, Tensor], Tensor] | None = None
        if save_kv_cache and self.sharded:  # SGLang knows which shard keeps the token
            pool.set_mla_kv_buffer(layer, forward_batch.out_cache_loc, k, k_rope)
        elif save_kv_cache and self.rotation:
            new = self.rotation.tokens(k, k_rope)[:, 0], forward_batch.out_cache_loc
        elif save_kv_cache:
            new = _parts(k, k_rope, lambda x: x[:, 0]), forward_batch.out_cache_loc

        mode = forward_batch.forward_mode
        shape = len(layout.table), 1 if mode.is_decode() else self.drafts
        rows = shape[0] * shape[1]
        pair = _parts(q, q_rope, lambda x: x[:rows].unflatten(0, shape))
        if self.sharded:
            out, lse = decode(pair, cache, layout, softmax_scale=layer.scaling, return_lse=True)
            return out.view(len(q), -1), lse.view(len(q), -1) / math.log(2)  # SGLang merges in base 2
        mask = self.trees[: shape[0]] if self.trees is not None and mode.is_target_verify() else None
        out = decode(pair, cache, layout, softmax_scale=layer.scaling, mask=mask, new=new)
        out = (self.rotation.back(out) if self.rotation else out).flatten(2).flatten(0, 1)
        # Data parallelism can pad a draft's batch after its layout was made.
        return out if rows == len(q) else torch.nn.functional.pad(out, (0, 0, 0, len(q) - rows))

    forward_extend = forward_decode  # only drafts come here
