"""The files that commands write. Each takes the place of an earlier one only once it is whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from .terminal import UsageError


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{option} cannot write {path}: {error.strerror or error}.") from None


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe: it holds nothing, and its reader sees each opening."""
    return path.is_char_device() or path.is_fifo()


@contextmanager
def _drafting(path: Path) -> Iterator[tuple[Path, Path]]:
    """The file that the path leads to, and a free name on the same file system."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target):
        target.open("ab").close()  # a rename would pass over a read-only file's permissions
    with tempfile.TemporaryDirectory(prefix=".mixed-mla-", dir=target.parent) as folder:
        yield target, Path(folder, target.name)


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """By option: a command's inputs and outputs."""
    given = [(option, path) for option, path in paths.items() if path]
    for (first, path), (second, other) in combinations(given, 2):
        if os.path.realpath(path) == os.path.realpath(other):
            raise UsageError(f"{first} and {second} both name {path}; expected two files.")


def check_writable(option: str, path: Path) -> None:
    """Finds before the work what would lose its result, and leaves all as it was."""
    with _writing(option, path):
        if not _is_stream(path):
            with _drafting(path) as (_, draft):
                draft.touch()


def write(option: str, path: Path, content: bytes) -> None:
    with _writing(option, path):
        if _is_stream(path):
            path.write_bytes(content)
            return
        with _drafting(path) as (target, draft):
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)


def write_json(path: Path, record: object) -> None:
    write("--json", path, f"{json.dumps(record, indent=2)}\n".encode())
