"""Runs the Triton back end on CPU tensors, in Triton's interpreter, with that one's gaps filled."""

import contextlib
import functools
import re
import threading
import warnings
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from support import serving_cpu
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    InterpreterOptions,
    TensorHandle,
)

from mixed_mla.backends import triton as backend
from mixed_mla.backends.triton import empties, jit, masks, partials, pieces, plan, schedule
from mixed_mla.formats.elements import E2M1_SIZES as E2M1

LOOPING = empties, masks, partials, pieces, schedule
DTYPES = {
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def _values(handle):
    return torch.from_numpy(np.array(handle.data, order="C")).view(DTYPES[handle.dtype.scalar])


def _convert(builder, source, type, rounding=None):
    """The interpreter's own conversions cut bf16 short, and lose NaN."""
    bytes_ = _values(source).to(DTYPES[type.scalar]).contiguous().view(torch.uint8).numpy()
    return TensorHandle(bytes_.view(interpreter._get_np_dtype(type.scalar)), type.scalar)


def _dot(builder, a, b, sums, *_):
    return TensorHandle(_values(a).float().numpy() @ _values(b).float().numpy() + sums.data, tl.float32)


def _splat(builder, type, scalar):
    """The interpreter's own gives the result of a comparison the type of what was compared."""
    return TensorHandle(np.full(type.shape, scalar.data), scalar.dtype.scalar)


def _gfx950_conversion(text, constraints, arguments, dtype, **_):
    """v_cvt_scalef32_pk_bf16_fp4: the byte that op_sel picks, its low nibble first, times a float32."""
    low, high = map(int, re.fullmatch(r"v_cvt_scalef32_pk_bf16_fp4 .* op_sel:\[(\d),(\d),0\]", text).groups())
    words, factors = (torch.from_numpy(np.array(x.handle.data, order="C")) for x in arguments)
    byte, table = words >> 8 * (low + 2 * high), torch.tensor([*E2M1, *(-x for x in E2M1)], device="cpu")
    pairs = table[torch.stack([byte & 15, byte >> 4 & 15], -1)] * factors.view(torch.float32)[..., None]
    return tl.tensor(
        TensorHandle(pairs.bfloat16().view(torch.int32)[..., 0].numpy(), dtype), arguments[0].type
    )


def loop(*bounds, **_):
    """A compiled loop counts in tensors."""
    return (tl.full([], i, tl.int32) for i in range(*bounds))


@functools.cache
def _rewritten(function):
    return InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting():
    with contextlib.ExitStack() as undo:
        for user in plan.attend, tl.sum:  # one patches triton.language, the other its core
            undo.callback(interpreter._patch_lang(user.fn).restore)
        conversions = dict.fromkeys(("create_fp_ext", "create_fp_trunc", "create_fp_to_fp"), _convert)
        for patch in (
            mock.patch.multiple(InterpreterBuilder, create_dot=_dot, create_splat=_splat, **conversions),
            mock.patch.object(triton.JITFunction, "__call__", lambda f, *a, **k: _rewritten(f.fn)(*a, **k)),
            mock.patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())),
            mock.patch.object(tl, "inline_asm_elementwise", _gfx950_conversion),
            *(mock.patch.object(module, "range", loop) for module in LOOPING),
            mock.patch.object(tl, "range", loop),
            mock.patch.object(
                interpreter.interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False)
            ),
            mock.patch.object(backend.arguments, "of_first_lane", lambda x: x),
            mock.patch.object(tl, "condition", lambda value, **_: value),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            undo.enter_context(patch)
        yield


def _scalars(value, type):
    if isinstance(value, tuple):
        return type(*map(_scalars, value, type.__annotations__.values()))
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(type)), type), type)


class Card:
    """Only AMD's architectures will do: NVIDIA's decoders are PTX."""

    busy = threading.Lock()

    def __init__(self, arch="gfx950", sms=4):
        self.arch, self.sms = arch, sms

    def load(self, function, constant, device, **options):
        def launch(grid, *arguments):
            arguments = list(map(_scalars, arguments, function.fn.__annotations__.values()))
            with self.busy, _interpreting():
                interpreter.interpreter_builder.set_grid_dim(*grid)
                for program in np.ndindex(grid):
                    interpreter.interpreter_builder.set_grid_idx(*program)
                    function(*arguments, constant)

        return launch

    @contextlib.contextmanager
    def plugged_in(self):
        """Within this, `backend="triton"` takes CPU tensors."""
        with (
            mock.patch.multiple(jit, load=self.load, describe=lambda _: (self.arch, self.sms)),
            mock.patch.object(plan, "load", self.load),
            serving_cpu(backend),
        ):
            yield self
