"""`mixed-mla export`: a back end's own modules, joined into one file."""

import argparse
import ast
import hashlib
import textwrap
from pathlib import Path

from .. import __version__
from ..compat.gpumode import TASK_FORMATS
from . import files
from .terminal import UsageError, say

HELP = "write a one-file submission for the GPU MODE amd-mixed-mla leaderboard"

SOURCES = Path(__file__).parent.parent / "backends"
RUN_ON = {
    "triton": "This kernel has run on an H100. Its MI355X code has run on an emulator, and on no card.",
    "cdna4": "This kernel is for the MI355X alone. Its code has run on an emulator, and on no card.",
}
HEADER = """\
#!POPCORN leaderboard amd-mixed-mla
#!POPCORN gpu MI355X
\"\"\"MLA decode over the task's {format} cache. It reads every token, and needs only torch and Triton 3.6.

{run_on}
Written by `mixed-mla export` from mixed-mla {version} (MIT licence). `custom_kernel` is at the end.
\"\"\"
"""
SEAL = b"\n\n# `mixed-mla export` replaces this file only while the SHA-256 of all before this note is\n# "
# The SHA-256 of each file that was exported without a seal, by version 0.1.0.
UNSEALED = {
    "160babc1d79f4fdb19b5ce184145145628293cdd2a251006ec09d45690a5c1ba",  # bf16
    "cceded7dfabf7459482e4d234f6f9605dfd7f306ef6a217cf1e033a4bbc0af24",  # fp8
    "68cfc4a91f9f0fee07527eea8172ab87e3667b0ac69108c9e6bcf3a93bb18f49",  # mxfp4
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=TASK_FORMATS, default="fp8", help="the cache that it reads (default: fp8)"
    )
    parser.add_argument(
        "--backend", choices=RUN_ON, default="triton", help="the kernel that it holds (default: triton)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("submission.py"),
        metavar="FILE",
        help="default: submission.py",
    )
    parser.add_argument("--force", action="store_true", help="replace a file that is not an unedited export")


def _imported(path: Path, node: ast.ImportFrom) -> Path:
    """The file that a relative import names."""
    module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
    return module / "__init__.py" if module.is_dir() else module.with_suffix(".py")


def _gather(path: Path, imports: set[str], bodies: dict[Path, str]) -> None:
    """Adds a module of SOURCES after those that it imports. Its docstring becomes a comment."""
    name, text = path.relative_to(SOURCES).as_posix(), path.read_text(encoding="utf-8")
    tree = ast.parse(text)
    nodes = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in nodes:
        if isinstance(node, ast.Import):
            imports.add(ast.unparse(node))
        elif not node.level:
            imports.update(f"from {node.module} import {ast.unparse(alias)}" for alias in node.names)
        elif (module := _imported(path, node)) not in bodies:
            _gather(module, imports, bodies)
    comment = textwrap.indent(f"{name}\n{ast.get_docstring(tree)}", "# ", lambda _: True)
    bodies[path] = "\n".join([comment.replace("# \n", "#\n"), *text.splitlines()[nodes[-1].end_lineno :]])


def source(format: str, backend: str = "triton") -> str:
    imports: set[str] = set()
    bodies: dict[Path, str] = {}
    _gather(entry := SOURCES / backend / "entry.py", imports, bodies)
    bodies[entry] = bodies[entry].replace('\nFORMAT = "fp8"', f'\nFORMAT = "{format}"')
    head = "\n".join(
        [HEADER.format(format=format, version=__version__, run_on=RUN_ON[backend]), *sorted(imports)]
    )
    return "\n\n\n".join([head, *bodies.values()]) + "\n"


def _sealed(body: bytes) -> bytes:
    return body + SEAL + f"{hashlib.sha256(body).hexdigest()}\n".encode()


def _unedited(content: bytes) -> bool:
    """Whether an export of any version wrote exactly this."""
    return content == _sealed(content.rpartition(SEAL)[0]) or hashlib.sha256(content).hexdigest() in UNSEALED


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output
    files.check_writable("--output", path)
    if not arguments.force and path.is_file() and path.stat().st_size and not _unedited(path.read_bytes()):
        raise UsageError(
            f"--output would replace {path}, which is not an unedited export. "
            "Name another file, or add --force."
        )
    files.write("--output", path, _sealed(source(arguments.format, arguments.backend).encode()))
    say(f"Wrote {path}, which reads the {arguments.format} cache.", RUN_ON[arguments.backend])
    return 0
