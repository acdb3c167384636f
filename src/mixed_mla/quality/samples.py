"""What a model is fed."""

from typing import NamedTuple

from torch import Tensor

PROMPT = 32  # tokens, on plain text


class Sample(NamedTuple):
    """The first `prompt` tokens take the model's own attention, and the last is only predicted."""

    ids: Tensor
    prompt: int = PROMPT

    @property
    def targets(self) -> Tensor:
        """The tokens that decode steps predict, which are those that are scored."""
        return self.ids[self.prompt + 1 :]
