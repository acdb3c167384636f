"""The files that commands write. Each takes the place only of its like, and only once it is whole."""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from .terminal import UsageError

LARGEST = 64 << 20  # bytes: far more than any file of ours, so a model's weights are not read to be refused


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace a file that this command did not write")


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


def check_output(option: str, path: Path, like: str, is_like: Callable[[bytes], bool], force: bool) -> None:
    """Finds before the work what would lose its result or another file, and leaves all as it was."""
    with _writing(option, path):
        if _is_stream(path):
            return
        with _drafting(path) as (target, draft):
            draft.touch()
        if force or not target.exists():
            return
        with target.open("rb") as file:
            content = file.read(LARGEST)
    if content and not is_like(content):
        raise UsageError(
            f"{option} would replace {path}, which is not {like}. Name another file, or add --force."
        )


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


def check_json(path: Path, command: str, keys: Set[str], force: bool) -> None:
    """Every report of the command has these keys."""

    def is_report(content: bytes) -> bool:
        try:
            record = json.loads(content)
        except (ValueError, RecursionError):
            return False
        return isinstance(record, dict) and keys <= record.keys()

    check_output("--json", path, f"a report of `mixed-mla {command}`", is_report, force)


def write_json(path: Path, record: object) -> None:
    write("--json", path, f"{json.dumps(record, indent=2)}\n".encode())
