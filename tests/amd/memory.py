"""Loads and LDS.

A copy into LDS fills its place with NaN when it is issued, and lands only once a wait covers it. So a tile
that is read too early, or fetched over one that is still in use, gives a wrong result.
"""

import re
from collections import defaultdict, deque

import numpy as np

from .wave import LANES, M0, MEMORY, array_at, by_lane, by_register

SIZES = {"UBYTE": 1, "USHORT": 2, "DWORD": 4, "DWORDX2": 8, "DWORDX3": 12, "DWORDX4": 16}
NO_SCALAR = 127  # as a global load's base

in_flight = defaultdict(deque)  # each wave's loads, oldest first: a copy's place and bytes, or None
spilled = defaultdict(lambda: np.zeros((1024, 64), np.uint32))
watchers = []  # each is called with the addresses of a load's active lanes, and its size


def _load(w, i, addresses, valid, target):
    size = SIZES[i.op.name.rsplit("_", 1)[1]]
    data, lanes = np.zeros((64, max(size, 4)), np.uint8), LANES[valid & w.active]
    for watcher in watchers:
        watcher(addresses[lanes], size)
    data[lanes, :size] = MEMORY[addresses[lanes, None] + np.arange(size) - 1]
    if target is None:
        assert size in (4, 16) and not i.offset
        place = (int(w.s[M0]) + np.arange(64 * size).reshape(64, size))[w.active]
        w.lds[place] = 0xFF
        in_flight[w.name].append((place, data[w.active]))
    else:
        w.write(target, by_register(data), i.acc)
        in_flight[w.name].append(None)


def _buffer_addresses(w, i):
    """And whether each is in range."""
    low, high, size = map(int, w.s[i.srsrc.offset :][:3])
    assert not i.idxen and not high >> 16
    offsets = w.read(i.vaddr)[0].astype(np.int64) * i.offen + i.offset
    return (high << 32 | low) + int(w.s[i.soffset.offset]) + offsets, offsets < size


def buffer_load(w, i):
    _load(w, i, *_buffer_addresses(w, i), None if i.lds else i.vdata)


def narrow_store(w, i):
    """The emulator's stores a whole word."""
    _, _, kind, *half = i.op.name.split("_")
    addresses, valid = _buffer_addresses(w, i)
    size, data = SIZES[f"U{kind}"], by_lane(w.read(i.vdata, 1, i.acc), np.uint8)[:, 2 * bool(half) :]
    for lane in LANES[valid & w.active]:
        array_at(int(addresses[lane]), np.uint8, size)[:] = data[lane, :size]


def _global_addresses(w, i):
    if i.saddr.offset == NO_SCALAR:
        addresses = by_lane(w.read(i.addr, 2), np.int64)[:, 0]
    else:
        addresses = w.s[i.saddr.offset :][:2].view(np.int64) + w.read(i.addr)[0]
    return addresses + ((i.offset ^ 0x1000) - 0x1000)


def global_load(w, i):
    _load(w, i, _global_addresses(w, i), w.active, None if "_LDS_" in i.op.name else i.vdst)


def atomic_add(w, i):
    """The emulator's does not return the old value."""
    before = np.zeros((1, 64), np.uint32)
    for lane in LANES[w.active]:
        cell = array_at(int(_global_addresses(w, i)[lane]), np.uint32, 1)
        before[0, lane] = cell[0]
        cell += w.read(i.data)[0, lane]
    if i.sc0:
        w.write(i.vdst, before)


def spill(w, i):
    """The emulator gives all waves the same scratch memory."""
    assert i.saddr.offset == NO_SCALAR and not i.sve
    rows = spilled[w.name][i.offset // 4 :][: SIZES[i.op.name.rsplit("_", 1)[1]] // 4]
    if "LOAD" in i.op.name:
        w.write(i.vdst, rows, i.acc)
        in_flight[w.name].append(None)
    else:
        rows[:, w.active] = w.read(i.data, len(rows), i.acc)[:, w.active]


def wait(w, i):
    """Stores count too on the card. Leaving them out only lands a copy later."""
    loads, most = in_flight[w.name], i.simm16 & 15 | i.simm16 >> 14 << 4
    while len(loads) > most:
        if copy := loads.popleft():
            w.lds[copy[0]] = copy[1]


def transposed_read(w, i):
    """Each 16 lanes read a matrix of 16 columns, 8 bytes a lane, and each lane gets a column."""
    addresses = w.read(i.addr)[0] + (i.offset1 << 8 | i.offset0)
    data = w.lds[addresses[:, None] + np.arange(8)].view(np.uint16 if i.op.name.endswith("16") else np.uint8)
    w.write(i.vdst, by_register(data.reshape(4, -1, 16).transpose(0, 2, 1).reshape(64, -1)), i.acc)


def read_or_write(w, i):
    """The emulator's reads for idle lanes too, and takes no accumulator as a source."""
    form = re.fullmatch(r"DS_(READ|WRITE)(2)?(ST64)?_[BU](\d+)(_D16_HI)?", i.op.name)
    verb, two, far, bits, high = form.groups()
    size, addresses = int(bits) // 8, np.where(w.active, w.read(i.addr)[0], 0)
    step = size * (64 if far else 1)
    offsets = (i.offset0 * step, i.offset1 * step) if two else (i.offset1 << 8 | i.offset0,)
    places = [(addresses + np.uint32(offset))[:, None] + np.arange(size) for offset in offsets]
    if verb == "READ":
        data = np.concatenate([w.lds[place] for place in places], 1)
        w.write(i.vdst, by_register(np.pad(data, [(0, 0), (0, -size % 4)])), i.acc)
        return
    for place, source in zip(places, (i.data0, i.data1), strict=False):
        data = by_lane(w.read(source, -(-size // 4), i.acc), np.uint8)[:, 2 * bool(high) :][:, :size]
        w.lds[place[w.active]] = data[w.active]


def nothing(w, i):
    """Programs run one after another, and see the same memory."""


HANDLERS = {
    "BUFFER_LOAD": buffer_load,
    "BUFFER_STORE_BYTE": narrow_store,
    "BUFFER_STORE_SHORT": narrow_store,
    "GLOBAL_LOAD": global_load,
    "GLOBAL_ATOMIC_ADD": atomic_add,
    "SCRATCH_": spill,
    "S_WAITCNT": wait,
    "DS_READ_B64_TR": transposed_read,
    "DS_READ": read_or_write,
    "DS_WRITE": read_or_write,
    "BUFFER_INV": nothing,
    "BUFFER_WBL2": nothing,
}
