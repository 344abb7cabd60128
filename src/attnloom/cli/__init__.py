"""The `attnloom` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from attnloom.cli import bench, check

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attnloom", description="Fused, programmable attention.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("check", check), ("bench", bench)):
        command = commands.add_parser(name, help=(module.__doc__ or "").partition("\n")[0], description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return 130
    return status
