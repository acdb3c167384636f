"""Two things that LLVM must be told and Gluon cannot say, so they are written into its IR.

LLVM makes an LDS access wait for every copy that is on its way, unless the access is marked as apart from
them, and Triton marks only some reads. That would drain the ring at each tile. Our accesses touch a slot only
after the `wait_group` that covers it, so all are marked. The wait counts themselves stay the compiler's.

Its scheduler would put off a tile's copies, and start so many products at once that registers spill. A
`fence` becomes the intrinsic that it moves nothing across.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

MARK = re.compile(r", !alias\.scope !\d+, !noalias !\d+$", re.MULTILINE)
UNMARKED = re.compile(r"^ +(?:%\S+ = load|store) [^!\n]*ptr addrspace\(3\)(?:(?!!noalias).)*$", re.MULTILINE)
FENCE = re.compile(r'%\S+ = (?:tail )?call i32 asm sideeffect "; fence \$0", "=s"\(\).*')
SCHEDULING_BARRIER = "void @llvm.amdgcn.sched.barrier"
HOOK_LOCK = threading.Lock()


@gluon.jit
def fence() -> None:
    gl.inline_asm_elementwise("; fence $0", "=s", [], gl.int32, is_pure=False, pack=1)


def add_hints(code: str) -> str:
    if "void @attend_cdna4(" not in code:  # another thread's kernel
        return code
    (mark,) = set(MARK.findall(code))
    code = UNMARKED.sub(lambda line: line[0] + mark, code)
    return FENCE.sub(f"call {SCHEDULING_BARRIER}(i32 0)", code) + f"declare {SCHEDULING_BARRIER}(i32)\n"


@contextmanager
def hinting() -> Iterator[None]:
    """While the kernel is compiled."""
    knobs = triton.knobs.runtime

    def hook(backend: object, stages: dict[str, Callable[..., str]], *others: Any) -> None:
        if earlier:
            earlier(backend, stages, *others)
        lower = stages["llir"]
        stages["llir"] = lambda *given: add_hints(lower(*given))

    with HOOK_LOCK:
        earlier, knobs.add_stages_inspection_hook = knobs.add_stages_inspection_hook, hook
        try:
            yield
        finally:
            knobs.add_stages_inspection_hook = earlier
