"""Measure this simulator, the floor and any peers in turns, and print the medians and the ratios to the floor.

make bench FLAGS="--rounds 5 --peer 'go=/path/to/llm-d-inference-sim'"
"""

import argparse
import asyncio
import shlex
import sys
from pathlib import Path
from statistics import median

from benchmarks.cpu_cost import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    options = parser.parse_args()
    commands = {
        "floor": shlex.join([sys.executable, str(Path(__file__).with_name("floor.py"))]),
        "inference-sim": shlex.join([sys.executable, "-m", "app"]),
        **dict(peer.split("=", 1) for peer in options.peer),
    }
    rounds = [
        {name: asyncio.run(measure(command)) for name, command in commands.items()} for _ in range(options.rounds)
    ]

    print(f"{'':24}", *(f"{name:>14}" for name in [*commands, "ratio to floor"]))
    for figure in rounds[0]["floor"]:
        medians = {name: median(reports[name][figure] for reports in rounds) for name in commands}
        ratio = f"{medians['inference-sim'] / medians['floor']:.2f}" if medians["floor"] > 0 else "-"
        print(f"{figure:24}", *(f"{value:14g}" for value in medians.values()), f"{ratio:>14}")


if __name__ == "__main__":
    main()
