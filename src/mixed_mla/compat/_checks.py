"""What the interfaces check in common."""

from torch import Tensor

from ..facts import Facts


def refuse(**given: bool) -> None:
    """Takes the names of unsupported arguments, each with whether the caller used it."""
    for name, used in given.items():
        if used:
            raise NotImplementedError(f"mixed-mla does not support this value of {name}.")


def expect_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if (facts := Facts.of(name, tensor)).ndim != len(axes):
        raise facts.wrong_shape(f"[{', '.join(axes)}]")
