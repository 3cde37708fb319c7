"""`inference-sim serve`, and the same with no subcommand."""

import gc
import logging
import signal
import sys
from contextlib import ExitStack, closing

import uvloop

from app.commands.common import configure, read_command_line
from app.errors import UsageError
from app.http.server import bind, serve
from app.settings.command_line import CommandLine, Given
from app.settings.flags import own_flags
from app.settings.sections import Dialect
from app.simulator import Simulator
from app.summary import log_summary
from kvcache.publisher import EndpointError
from tokenization.base import TokenizerLoadError
from tokenization.loader import load_model

logger = logging.getLogger(__name__)

USAGE = """
A GPU-free stand-in for vLLM.

usage: inference-sim serve MODEL [flags]     serve, with vLLM's defaults
       inference-sim --model MODEL [flags]   serve, with llm-d-inference-sim's defaults
       inference-sim replay TRACE [flags]    run a trace in virtual time
       inference-sim events ENDPOINT         print a server's KV events

Turn a switch off with --no-NAME or --NAME=false. Durations are written 250ms or 1.5s.
vLLM's other flags are accepted, and named at start-up as having no effect.
"""
SECTIONS = ("model", "server", "api", "tokenizer", "scheduler", "cache", "events", "latency")


def run(arguments: list[str], *, named: bool = True) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # nothing is running yet, so there is nothing to drain
    line = read_command_line(arguments, USAGE, SECTIONS)
    settings = configure(line, take_model_argument(line, named=named), SECTIONS)
    if not settings.model.model:
        raise UsageError("no model was named: try 'inference-sim serve MODEL', or see --help")
    with ExitStack() as resources:
        listener = resources.enter_context(bind(settings.server.host, settings.server.port))
        try:
            model = load_model(settings.model.model, settings.tokenizer)
            simulator = resources.enter_context(closing(Simulator(settings, model, port=listener.getsockname()[1])))
        except (TokenizerLoadError, EndpointError) as error:
            raise UsageError(str(error)) from None
        tune_runtime()
        uvloop.run(serve([(simulator, listener)], on_started=lambda: log_summary(simulator, listener)))


def take_model_argument(line: CommandLine, *, named: bool) -> Dialect:
    """Make a positional model the `--model` flag, and say whose command line this is."""
    positional_model = bool(line.positionals) and "model" not in line.given
    if positional_model:
        line.given["model"] = Given(own_flags()["model"], line.positionals.pop(0), "MODEL")
    if not (named or positional_model):
        if line.positionals:  # llm-d-inference-sim skips stray words, so manifests may hold some
            logger.warning("Skipping stray words: %s", " ".join(line.positionals))
        return "llm-d"
    if line.positionals:
        raise UsageError(f"unexpected argument {line.positionals[0]!r}; the commands are serve, replay and events")
    return "vllm"


def tune_runtime() -> None:
    # Start-up's objects live for good, and requests leave next to no cycles, so full collections can be rare.
    gc.freeze()
    gc.set_threshold(2000, 25, 50)
    gc.enable()
    sys.setswitchinterval(0.001)  # a thread that tokenizes must hand the GIL back before a token is late
