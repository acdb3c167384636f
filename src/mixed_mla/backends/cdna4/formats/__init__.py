"""The formats that the kernel reads."""

from .fp8 import FP8_READER
from .mxfp4 import MXFP4_READER
from .plain import BF16_READER

READERS = {reader.name: reader for reader in (BF16_READER, FP8_READER, MXFP4_READER)}
