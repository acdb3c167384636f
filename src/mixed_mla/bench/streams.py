"""Keeps a run going whatever becomes of stdout and stderr, and whoever prints to them."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class Stream:
    """A text stream that leads to the null device from its first failure on."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.failure: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):  # a caller's StringIO encodes nothing
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as failure:
            self.failure = failure
            with open(os.devnull, "wb") as null:  # or Python's own flush would fail at exit, with status 120
                os.dup2(null.fileno(), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")


@contextmanager
def forgiving() -> Iterator[Stream]:
    """Within this, printing raises nothing. Gives stdout."""
    with open(os.devnull, "w") as null:  # for a stream that was closed from the start, which is None
        out, errors = Stream(sys.stdout or null), Stream(sys.stderr or null)
        with redirect_stdout(out), redirect_stderr(errors):
            try:
                yield out
            finally:
                out.flush()
                errors.flush()
