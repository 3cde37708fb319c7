"""`inference-sim serve`, and the same with no subcommand."""

import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing

import uvloop

from app.commands.common import configure, load_tokenizer, read_command_line
from app.datasets.download import open_dataset
from app.errors import UsageError
from app.http.server import bind, serve
from app.http.tls import create_tls_context
from app.settings.command_line import CommandLine, Given
from app.settings.flags import own_flags
from app.settings.sections import SERVING_SECTIONS, Dialect, ServerSettings
from app.simulator import Simulator
from app.summary import log_summary
from kvcache.publisher import EndpointError
from tokenization.base import PromptError, TokenizerUnavailableError

logger = logging.getLogger(__name__)

USAGE = """
A GPU-free stand-in for vLLM.

usage: inference-sim serve MODEL [flags]     serve, with vLLM's defaults
       inference-sim --model MODEL [flags]   serve, with llm-d-inference-sim's defaults
       inference-sim replay TRACE [flags]    run a trace in virtual time
       inference-sim events ENDPOINT         print a server's KV events
       inference-sim dataset FILE [flags]    build a dataset of replies

Turn a switch off with --no-NAME or --NAME=false. Durations are written 250ms or 1.5s.
vLLM's other flags are accepted, and named at start-up as having no effect.
"""


def run(arguments: list[str], *, named: bool = True) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # nothing is running yet, so there is nothing to drain
    line = read_command_line(arguments, USAGE, SERVING_SECTIONS)
    settings = configure(line, take_model_argument(line, named=named), SERVING_SECTIONS)
    if not settings.model.model:
        raise UsageError("no model was named: try 'inference-sim serve MODEL', or see --help")
    tls = create_tls_context(settings.server)
    with ExitStack() as resources:
        ports = _ports_by_rank(settings.server)
        listeners = {rank: resources.enter_context(bind(settings.server.host, port)) for rank, port in ports.items()}
        dataset, model = open_dataset(settings), load_tokenizer(settings)
        simulators: dict[int, Simulator] = {}
        for rank, listener in listeners.items():
            try:
                simulator = Simulator(settings, model, dataset, port=listener.getsockname()[1], rank=rank)
            except (EndpointError, PromptError, TokenizerUnavailableError) as error:
                raise UsageError(str(error)) from None
            simulators[rank] = resources.enter_context(closing(simulator))
            simulator.ranks = simulators
        ranks = list(zip(simulators.values(), listeners.values(), strict=True))
        tune_runtime()
        uvloop.new_event_loop().run_until_complete(serve(ranks, tls, lambda: log_summary(ranks, secure=bool(tls))))
    exit_now()


def _ports_by_rank(settings: ServerSettings) -> dict[int, int]:
    if settings.data_parallel_rank >= 0:
        return {settings.data_parallel_rank: settings.port}
    return {rank: settings.port and settings.port + rank for rank in range(settings.data_parallel_size)}


def exit_now() -> None:
    """Without waiting for a thread that still works for a client who is gone."""
    logging.shutdown()
    os._exit(0)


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
        raise UsageError(
            f"unexpected argument {line.positionals[0]!r}; the commands are serve, replay, events and dataset"
        )
    return "vllm"


def tune_runtime() -> None:
    # Start-up's objects live for good, and requests leave next to no cycles, so full collections can be rare.
    gc.freeze()
    gc.set_threshold(2000, 25, 50)
    gc.enable()
    sys.setswitchinterval(0.001)  # a thread that tokenizes must hand the GIL back before a token is late
