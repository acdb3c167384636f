"""AMD's aiter: MLA decode, its two metadata calls, and the MXFP4 helpers.

Our kernels divide the work on the device at each call, so the metadata holds no schedule and cannot go stale.
The arguments that only tune aiter's schedule are accepted, and change no result.
"""

from . import dtypes, mla
from .ops.attention import get_mla_metadata_info_v1, get_mla_metadata_v1

__all__ = ["dtypes", "get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla"]
