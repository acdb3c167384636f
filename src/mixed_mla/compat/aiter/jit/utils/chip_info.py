"""The card at hand."""

import torch

from .....data.facts import architecture


def get_gfx() -> str:
    """Such as "gfx950". Any other device gives its true name, such as "sm_90" or "cpu"."""
    return architecture(torch.device("cuda")) if torch.cuda.is_available() else "cpu"
