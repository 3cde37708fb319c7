"""A server's own CPU time and memory."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from statistics import median

from benchmarks.clients import run_streams, send_all
from benchmarks.harness import FLOOR, OURS, Server, completion, serving, words

Figures = Iterator[tuple[str, float]]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
_ROUND_S = 4  # a slow server gets through fewer requests


def measure(command: str) -> Figures:
    with serving(command, inter_token_latency="20ms") as server:
        yield "start-up, s", server.startup_s
        yield "idle memory, MiB", server.rss_mib()
        yield "streamed token, us", per_token(server)
        yield "scrape of an idle server, us", per_request(server, repeat(_SCRAPE, 3000), 1)
    with serving(command) as server:
        yield "short request, us", per_short_request(server)
    with serving(command) as server:
        filling, full = per_long_request(server)
        yield "long request, cache not full, us", filling
        yield "long request, cache full, us", full
        yield "loaded memory, MiB", server.rss_mib()
    if command != FLOOR:
        with serving(command, max_model_len=1_100_000, max_num_seqs=1, max_request_body_size_mb=64) as server:
            yield "million-token prompt, ms", per_request(server, [completion(words(10**6), 1)], 1) / 1000
    if command == OURS:  # llm-d-inference-sim has no real tokenizer of its own, but calls a vLLM for that
        real = {"tokenizer": REAL_MODEL, "force_dummy_tokenizer": "false", "max_model_len": 65_536}
        with serving(command, inter_token_latency="20ms", **real) as server:
            yield "real tokenizer: start-up, s", server.startup_s
            yield "real tokenizer: idle memory, MiB", server.rss_mib()
            yield "real tokenizer: streamed token, us", per_token(server)
        with serving(command, **real) as server:
            yield "real tokenizer: short request, us", per_short_request(server)
            yield "real tokenizer: long request, us", per_long_request(server)[1]


def per_request(server: Server, requests: Iterable[bytes], num_clients: int, seconds: float = _ROUND_S) -> float:
    before = server.cpu_us()
    count = send_all(server.port, requests, num_clients, seconds)
    return (server.cpu_us() - before) / count


def per_token(server: Server) -> float:
    """500 streams of 150 tokens."""
    requests, before = [completion(words(64), 150, stream=True) for _ in range(500)], server.cpu_us()
    streams = run_streams(server.port, requests, ramp_s=1)
    assert all(len(stream.chunks) >= 150 for stream in streams), "a server must send each token by itself"
    return (server.cpu_us() - before) / (500 * 150)


def per_short_request(server: Server) -> float:
    """64 words in and 16 tokens out, from 32 clients. These are too few to fill the cache."""
    return median(per_request(server, [completion(words(64), 16) for _ in range(4000)], 32) for _ in range(3))


def per_long_request(server: Server, num_words: int = 8000, num_blocks: int = 65_536) -> tuple[float, float]:
    """While the cache fills, and once it is full. Half of each prompt is a prefix that all share. One token out."""
    prefix, num_own = words(num_words // 2), num_words // 2

    def requests(num_tokens: int) -> list[bytes]:
        return [completion(f"{prefix} {words(num_own)}", 1) for _ in range(num_tokens // num_own)]

    filling = per_request(server, requests(16 * num_blocks - num_own), 2, seconds=60)
    return filling, per_request(server, requests(4_000_000), 2)
