"""The `inference-sim` command."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from app.errors import UsageError

_COMMANDS = ("serve", "engine-core", "replay", "events", "dataset")


def main() -> NoReturn:
    gc.disable()  # importing makes no garbage worth looking for; each command turns this back on
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
    except UsageError as error:
        print("inference-sim: error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(0)


def _run(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        from importlib.metadata import version

        print("inference-sim", version("inference-sim"))
    elif arguments and arguments[0] in _COMMANDS:
        import_module(f"app.commands.{arguments[0].replace('-', '_')}").run(arguments[1:])
    else:
        from app.commands import serve

        serve.run(["--help"] if arguments == ["help"] else arguments, named=False)
