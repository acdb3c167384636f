"""A tile is decoded into planes: plane `j` of `n` holds columns `j`, `j + n`, `j + 2n` and so on.

Packed values travel as 16-bit words, which shared memory can transpose, and each plane is elementwise in
those words, so Triton decodes in the operands' registers. The query is split the same way, and the output's
planes are interleaved once, at the end. AMD's own conversions give one plane, as 16-bit values do.

Where a decoder has a `run`, the planes take turns by so many columns, not by one.
"""

import triton
import triton.language as tl


@triton.jit
def spread(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeats each column."""
    return tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES)).reshape(
        x.shape[0], x.shape[1] * TIMES
    )


@triton.jit
def column_of(index: tl.tensor, plane: tl.tensor, PLANES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Where a plane's column lies among those of all planes."""
    return index + index // RUN * ((PLANES - 1) * RUN) + plane * RUN


@triton.jit
def deinterleave(x: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    if PLANES == 1:
        planes: tl.tuple = (x,)
    elif PLANES == 2:
        planes = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    elif PLANES == 4:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 4, 2, 2).split()
        plane0, plane2 = even.split()
        plane1, plane3 = odd.split()
        planes = (plane0, plane1, plane2, plane3)
    else:
        even, odd = deinterleave(x, 2)
        evens, odds = deinterleave(even, PLANES // 2), deinterleave(odd, PLANES // 2)
        planes = ()
        for j in tl.static_range(PLANES // 2):
            planes += (evens[j], odds[j])
    return planes


@triton.jit
def interleave(planes: tl.tuple, RUN: tl.constexpr = 1) -> tl.tensor:
    if len(planes) == 1:
        x = planes[0]
    elif len(planes) == 2:
        x = tl.join(planes[0], planes[1])
    elif len(planes) == 4:
        x = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    else:
        tl.static_assert(len(planes) == 8)
        even = tl.join(tl.join(planes[0], planes[4]), tl.join(planes[2], planes[6]))
        x = tl.join(even, tl.join(tl.join(planes[1], planes[5]), tl.join(planes[3], planes[7])))
    x = x.reshape(planes[0].shape[0], planes[0].shape[1] * len(planes))
    if RUN > 1:
        turns = x.reshape(x.shape[0], planes[0].shape[1] // RUN, RUN, len(planes))
        x = turns.permute(0, 1, 3, 2).reshape(x.shape[0], x.shape[1])
    return x
