"""The `mixed-mla` command. Its status is 0, 1 if a case failed, or 2 if it could not run as asked."""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import bench, check, export, info, quality
from .terminal import UsageError

COMMANDS = {"info": info, "check": check, "bench": bench, "export": export, "quality": quality}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mixed-mla",
        description="MLA decode over bf16, fp8 and MXFP4 caches: inspect, test and time it on this machine.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mixed-mla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        parser.exit(2, f"mixed-mla {arguments.command}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
