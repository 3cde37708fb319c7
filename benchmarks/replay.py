"""Measure the CPU time and peak memory of replaying a Mooncake trace, beside any peers.

    python -m benchmarks.replay TRACE [--peer 'NAME=COMMAND']

In COMMAND, {trace} and {workers} are filled in. Our own replay also runs the trace ten times over.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

OURS = shlex.join([sys.executable, "-m", "app", "replay"]) + " {trace} --num-workers {workers} --block-size 512"


def cost(command: str) -> tuple[float, float]:
    """Seconds of CPU, and MiB."""
    with subprocess.Popen(shlex.split(command), stdout=subprocess.DEVNULL) as process:
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def repeat(trace: Path, times: int, destination: Path) -> None:
    """Each copy follows the last, and shares no block with it."""
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    span, num_ids = max(row["timestamp"] for row in rows) + 1, max(max(row["hash_ids"]) for row in rows) + 1
    with destination.open("w") as file:
        for copy in range(times):
            for row in rows:
                hash_ids = [key + copy * num_ids for key in row["hash_ids"]]
                print(json.dumps(row | {"timestamp": row["timestamp"] + copy * span, "hash_ids": hash_ids}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    options = parser.parse_args()
    commands = {"inference-sim": OURS, **dict(peer.split("=", 1) for peer in options.peer)}
    with tempfile.TemporaryDirectory() as folder:
        repeat(options.trace, 10, longer := Path(folder, "trace.jsonl"))
        runs = {name: (command, options.trace) for name, command in commands.items()} | {"ten times": (OURS, longer)}
        print(f"{'':16}{'workers':>8}{'CPU s':>8}{'MiB':>8}")
        for workers in (1, 8):
            filled = [
                command.replace("{trace}", shlex.quote(str(trace))).replace("{workers}", str(workers))
                for command, trace in runs.values()
            ]
            rounds = [list(map(cost, filled)) for _ in range(options.rounds)]
            for name, *costs in zip(runs, *rounds, strict=True):
                seconds, memory = map(median, zip(*costs, strict=True))
                print(f"{name:16}{workers:8}{seconds:8.2f}{memory:8.0f}", flush=True)


if __name__ == "__main__":
    main()
