"""How much of a card a decode takes."""

import os

VARIABLE = "MIXED_MLA_SPARE_SMS"


def usable(sms: int) -> int:
    """A block whose SM is busy with other work would run after all the others, and double the time."""
    spare = os.environ.get(VARIABLE, "").strip() or "0"
    if not spare.isdecimal() or int(spare) >= sms:
        raise ValueError(f"{VARIABLE} is {spare!r}; expected a number from 0 to {sms - 1}.")
    return sms - int(spare)
