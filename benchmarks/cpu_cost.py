"""Measure a server's own CPU time on three loads over loopback, and print one JSON line.

    python -m benchmarks.cpu_cost 'COMMAND'      COMMAND must take llm-d-inference-sim's flags (Linux only)

stream: 500 streams of 150 tokens, 20 ms apart.    short: 64 words in, 16 tokens out, no latency.
long: 8,000 words in, half of them a shared prefix, 1 token out, no latency. The last two are medians of five rounds.
"""

import asyncio
import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from statistics import median

FLAGS = (
    "--model m --force-dummy-tokenizer --max-num-seqs 1000 --max-model-len 16384 --enable-kvcache --kv-cache-size 65536"
)
RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefghijklmnop", k=RNG.randint(2, 8))) for _ in range(5000)]


def family(pid: int) -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def cpu_s(pid: int) -> float:
    rows = [Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split() for member in family(pid)]
    return sum(int(row[11]) + int(row[12]) for row in rows) / os.sysconf("SC_CLK_TCK")


def rss_mib(pid: int) -> int:
    return (
        sum(int(Path(f"/proc/{m}/statm").read_text().split()[1]) for m in family(pid)) * os.sysconf("SC_PAGESIZE") >> 20
    )


@contextmanager
def server(command: str, extra: str = ""):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started = time.monotonic()
    process = subprocess.Popen(
        shlex.split(f"{command} {FLAGS} --port {port} {extra}"),
        env=os.environ | {"POD_IP": "127.0.0.1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while True:
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).close()
                break
            except OSError:
                if process.poll() is not None or time.monotonic() - started > 120:
                    sys.exit(f"{command} did not start")
                time.sleep(0.02)
        yield process.pid, port, time.monotonic() - started
    finally:
        process.terminate()
        process.wait(30)


def request(prompt: str, tokens: int, stream: bool = False) -> bytes:
    body = json.dumps(
        {"model": "m", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    ).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


def words(count: int) -> str:
    return " ".join(RNG.choices(WORDS, k=count))


async def unary(port: int, requests: list[bytes]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for payload in requests:
        writer.write(payload)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
    writer.close()


async def stream(port: int, delay: float) -> tuple[int, float]:
    await asyncio.sleep(delay)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request(words(64), 150, stream=True))
    received, first = b"", None
    while b"[DONE]" not in received[-40:]:
        data = await reader.read(65536)
        assert data, received[:300]
        received += data
        first = first or (b"data: " in received and time.monotonic())
    writer.close()
    return received.count(b"data: {"), time.monotonic() - first


async def spend(pid: int, jobs: list) -> tuple[float, list]:
    before = cpu_s(pid)
    results = await asyncio.wait_for(asyncio.gather(*jobs), 120)
    return (cpu_s(pid) - before) * 1e6, results


async def measure(command: str) -> dict[str, float]:
    with server(command, "--inter-token-latency 20ms") as (pid, port, startup):
        report = {"startup_s": round(startup, 2), "idle_rss_mib": rss_mib(pid)}
        cost, results = await spend(pid, [stream(port, index / 500) for index in range(500)])
        report["stream_us_per_token"] = round(cost / (500 * 150), 1)
        report["chunks_per_token"] = round(sum(chunks for chunks, _ in results) / (500 * 150), 2)
        report["gap_error_percent"] = round(sum(abs(span / (149 * 0.02) - 1) for _, span in results) / 5, 2)
        report["scrape_us"] = round(await scrape_cost(pid, port))
    with server(command) as (pid, port, _):
        short, long, prefix = [], [], words(4000)
        for _ in range(5):
            cost, _ = await spend(pid, [unary(port, [request(words(64), 16) for _ in range(200)]) for _ in range(32)])
            short.append(cost / 6400)
        for _ in range(5):
            cost, _ = await spend(
                pid, [unary(port, [request(f"{prefix} {words(4000)}", 1) for _ in range(100)]) for _ in range(8)]
            )
            long.append(cost / 800)
        report["short_us_per_request"], report["long_us_per_request"] = round(median(short)), round(median(long))
        report["loaded_rss_mib"] = rss_mib(pid)
    return report


async def scrape_cost(pid: int, port: int) -> float:
    """The CPU that 2,000 scrapes add to 100 running streams, per scrape."""
    scrapes = [b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"] * 2000
    alone, _ = await spend(pid, [stream(port, index / 500) for index in range(100)])
    scraped, _ = await spend(pid, [unary(port, scrapes), *(stream(port, index / 500) for index in range(100))])
    return (scraped - alone) / len(scrapes)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1]))))
