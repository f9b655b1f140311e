"""The `mxtensor` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

import mxtensor

_MODULES = {module.name: import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)}
COMMANDS = {name: module for name, module in _MODULES.items() if hasattr(module, "add_arguments")}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mxtensor", description=mxtensor.__doc__)
    parser.add_argument("--version", action="version", version=mxtensor.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    usual_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return 141
    except Exception as error:
        if os.environ.get("MXTENSOR_DEBUG"):
            raise
        print(f"mxtensor: error: {error or type(error).__name__}", file=sys.stderr)
        if not isinstance(error, (ValueError, OSError, ImportError)):
            print("Set MXTENSOR_DEBUG=1 for the traceback.", file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = usual_format
    return 0


def _format_warning(message: Warning | str, *place: object, **more: object) -> str:
    """The line of our source that gave a warning means nothing to someone at a terminal."""
    return f"warning: {message}\n"
