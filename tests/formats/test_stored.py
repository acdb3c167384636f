"""Stored tokens of int6 and mxfp4_16, so that neither can drift. Never write stored_tokens.json anew.

Its bytes were worked out from docs/formats.md in exact fractions, and so are the values here: no codec of
ours has a part in either.
"""

import json
import math
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_same_bits, ints

import mixed_mla as mla
from mixed_mla import reference

STORED = json.loads(Path(__file__).with_name("stored_tokens.json").read_text())
every_stored = pytest.mark.parametrize(
    ("format", "width"), [("int6", 576), ("int6", 512), ("mxfp4_16", 576)], ids=str
)


def originals(width):
    """Blocks of like sizes; of sizes far apart, one of them zeros; and a token that is all but zero."""
    wave = [(37 * i * i + 11 * i) % 509 - 254 for i in range(width)]
    return [
        [x * (5 + i // 64) / 1024 for i, x in enumerate(wave)],
        [x * 2.0 ** (2 - 3 * (i // 64)) if i // 64 != 2 else 0.0 for i, x in enumerate(wave)],
        [x * 2.0**-70 for x in wave],
    ]


def int6_values(token):
    values, blocks = [], (len(token) - 16) // 48
    for block in range(blocks):
        shorts = [int.from_bytes(token[48 * block + 2 * i :][:2], "little") for i in range(24)]
        x, y, z = shorts[:8], shorts[8:16], shorts[16:]
        codes = [short >> shift & 63 for run in (x, y, z) for shift in (4, 10) for short in run]
        codes += [(x[j] & 15) * 4 + (z[j] & 3) for j in range(8)]
        codes += [(y[j] & 15) * 4 + (z[j] >> 2 & 3) for j in range(8)]
        e, m = divmod(token[48 * blocks + block], 16)
        ratio = (1 + m / 16) * 2.0 ** (e - 15) if e else m * 2.0**-18
        power = 2.0 ** (token[-1] - 63) if token[-1] <= 190 else math.nan
        values += [(code - 31.5) * ratio * power for code in codes]
    return values


def mxfp4_16_values(token):
    nibbles = [byte >> shift & 15 for byte in token[:288] for shift in (0, 4)]
    sizes = 0, 0.5, 1, 1.5, 2, 3, 4, 6
    return [
        (-1.0) ** (x >> 3) * sizes[x & 7] * 2.0 ** (token[288 + i // 16] - 127) for i, x in enumerate(nibbles)
    ]


def stored(format, width):
    """The cache and its values. In the file, a token of mxfp4_16 has its scales after its codes."""
    tokens = [bytes.fromhex(text) for text in STORED[f"{format} {width}"]]
    data = ints([list(token) for token in tokens], torch.uint8)
    if format == "int6":
        return mla.KVCache(data, format), torch.tensor([int6_values(token) for token in tokens])
    cache = mla.KVCache(data[:, :288].clone(), format, scales=data[:, 288:].clone())
    return cache, torch.tensor([mxfp4_16_values(token) for token in tokens])


@every_stored
@pytest.mark.emulated(None)
def test_stored_tokens_are_read_and_written_as_ever(target, format, width):
    cache, values = stored(format, width)
    assert_same_bits(mla.dequantize(target.put(cache), dtype=torch.float32, backend=target.backend), values)
    written = mla.quantize(target.put(torch.tensor(originals(width))), format, backend=target.backend)
    for got, want in zip(written.tensors, cache.tensors, strict=True):
        if want is not None:
            assert_same_bits(got, want)


@every_stored
def test_decode_reads_the_stored_tokens(target, format, width):
    (cache, values), q = stored(format, width), torch.randn(1, 16, width).bfloat16()
    for slot in 0, 1:
        arguments = target.put((q, cache, mla.Ragged(ints([slot, slot + 1]))))
        out = mla.decode(*arguments, softmax_scale=1e-3, backend=target.backend)
        assert_close(out, reference.attend(q, values[slot : slot + 1], 1e-3)[0])


def test_the_int6_example_of_the_manual():
    kv = torch.zeros(1, 576)
    kv[0, [0, 8, 48, 56, 64]] = torch.tensor([3, -1, 0.5, -3, 0.25])
    cache = mla.quantize(kv, "int6")
    token = bytes(cache.data[0].tolist())
    assert [token[at : at + 2].hex(" ") for at in (0, 16, 32)] == ["f9 57", "00 82", "01 82"]
    assert token[432:].hex(" ") == "f8 c0" + " 00" * 13 + " 3b"
    values = mla.dequantize(cache, dtype=torch.float32)[0, [0, 8, 48, 56, 1]]
    assert values.tolist() == [steps * 3 / 32 for steps in (31.5, -10.5, 5.5, -31.5, 0.5)]
