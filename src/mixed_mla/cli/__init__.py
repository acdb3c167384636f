"""The `mixed-mla` command. Its status is 0, 1 if a case failed, or 2 if it could not run as asked."""

import argparse
from collections.abc import Sequence

from .. import __version__
from ..bench import streams
from . import bench, check, export, info, quality
from .terminal import UsageError

COMMANDS = {"info": info, "check": check, "bench": bench, "export": export, "quality": quality}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixed-mla",
        description="MLA decode over bf16, fp8, int6 and MXFP4 caches: inspect, test and time it here.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mixed-mla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with streams.forgiving() as out:
        parser = _parser()
        arguments = parser.parse_args(argv)
        try:
            status = COMMANDS[arguments.command].run(arguments)
            if out.failure and not isinstance(out.failure, ConnectionError):  # a reader is free to leave
                raise UsageError(f"stdout cannot be written: {out.failure.strerror or out.failure}.")
        except UsageError as error:
            parser.exit(2, f"mixed-mla {arguments.command}: error: {error}\n")
        except KeyboardInterrupt:
            return 130
        return status
