"""Load vLLM's Rust frontend with its own load generator, and compare its CPU time with the engine core's behind it.

make bench-engine-core
"""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.harness import cpu_s
from tokenization.loader import load_model, load_model_config
from tokenization.settings import TokenizerSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3
LOADS = [
    (1024, 128, 64, 2000),
    (1024, 128, 1, 500),
    (32, 8, 64, 5000),
    (128, 1024, 256, 500),
]  # in, out, clients, total


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_load(vllm_rs: str, folder: Path, port: int, load: tuple[int, int, int, int], seed: int) -> None:
    num_in, num_out, clients, total = load
    with tempfile.TemporaryDirectory() as results:
        flags = (
            f"--backend openai-chat --base-url http://127.0.0.1:{port} --model m --tokenizer {folder} --seed {seed}"
            f" --dataset-name random --random-input-len {num_in} --random-output-len {num_out} --ignore-eos"
            f" --num-prompts {total} --max-concurrency {clients} --disable-tqdm --ready-check-timeout-sec 60"
            f" --save-result --result-dir {results} --result-filename result.json"
        )
        subprocess.run([vllm_rs, "bench", "serve", *flags.split()], check=True, capture_output=True)
        result = json.loads(Path(results, "result.json").read_text())
    if result["total_output_tokens"] != total * num_out:
        sys.exit(f"only {result['completed']} of {total} requests were answered in full")


def main() -> None:
    [vllm_rs] = sys.argv[1:]
    load_model(MODEL, TokenizerSettings(tokenizer=MODEL))  # fetches the files
    folder = load_model_config(MODEL, TokenizerSettings()).paths["config.json"].parent
    port, handshake_port = free_port(), free_port()
    commands = [
        f"{sys.executable} -m app engine-core {folder} --handshake-address tcp://127.0.0.1:{handshake_port}",
        f"{vllm_rs} serve {folder} --served-model-name m --host 127.0.0.1 --port {port} --data-parallel-size-local 0"
        f" --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {handshake_port}",
    ]
    with ExitStack() as running:
        pids = []
        for command in commands:
            process = subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)
            pids.append(process.pid)
        run_load(vllm_rs, folder, port, (8, 8, 8, 50), seed=0)  # waits for both to be up
        print("tokens in, out, clients   engine core   vllm-rs   ratio    (ms of CPU per request)")
        for index, load in enumerate(LOADS):
            costs = []
            for seed in range(index * ROUNDS + 1, (index + 1) * ROUNDS + 1):  # new prompts, so that the cache misses
                before = [cpu_s(pid) for pid in pids]
                run_load(vllm_rs, folder, port, load, seed)
                costs.append([(cpu_s(pid) - start) / load[3] * 1000 for pid, start in zip(pids, before, strict=True)])
            core, frontend = map(median, zip(*costs, strict=True))
            print(f"{', '.join(map(str, load[:3])):24}{core:13.2f}{frontend:10.2f}{core / frontend:8.2f}", flush=True)


if __name__ == "__main__":
    main()
