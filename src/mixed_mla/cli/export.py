"""`mixed-mla export`: the Triton back end's own modules, joined into one file."""

import argparse
import ast
import textwrap
from pathlib import Path

from .. import __version__
from ..compat.gpumode import TASK_FORMATS
from .terminal import say, writing

HELP = "write a one-file submission for the GPU MODE amd-mixed-mla leaderboard"

SOURCES = Path(__file__).parent.parent / "backends" / "triton"
HEADER = """\
#!POPCORN leaderboard amd-mixed-mla
#!POPCORN gpu MI355X
\"\"\"MLA decode over the task's {format} cache. It reads every token, and needs only torch and Triton 3.6.

Written by `mixed-mla export` from mixed-mla {version} (MIT licence). `custom_kernel` is at the end.
\"\"\"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", choices=TASK_FORMATS, default="fp8", help="the cache that it reads (default: fp8)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("submission.py"),
        metavar="FILE",
        help="default: submission.py",
    )


def _gather(name: str, imports: set[str], bodies: dict[str, str]) -> None:
    """Adds a module after those that it imports. Its docstring becomes a comment."""
    text = (SOURCES / f"{name}.py").read_text(encoding="utf-8")
    tree = ast.parse(text)
    nodes = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in nodes:
        if isinstance(node, ast.Import):
            imports.add(ast.unparse(node))
        elif not node.level:
            imports.update(f"from {node.module} import {ast.unparse(alias)}" for alias in node.names)
        elif node.module and node.module not in bodies:
            _gather(node.module, imports, bodies)
    comment = textwrap.indent(f"{name}.py\n{ast.get_docstring(tree)}", "# ", lambda _: True)
    bodies[name] = "\n".join([comment.replace("# \n", "#\n"), *text.splitlines()[nodes[-1].end_lineno :]])


def source(format: str) -> str:
    imports: set[str] = set()
    bodies: dict[str, str] = {}
    _gather("entry", imports, bodies)
    bodies["entry"] = bodies["entry"].replace('\nFORMAT = "fp8"', f'\nFORMAT = "{format}"')
    head = "\n".join([HEADER.format(format=format, version=__version__), *sorted(imports)])
    return "\n\n\n".join([head, *bodies.values()]) + "\n"


def run(arguments: argparse.Namespace) -> int:
    with writing("--output", arguments.output):
        arguments.output.write_text(source(arguments.format), encoding="utf-8")
    say(f"Wrote {arguments.output}, which reads the {arguments.format} cache.")
    return 0
