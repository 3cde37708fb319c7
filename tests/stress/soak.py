"""Every API at once, with clients that leave or dawdle, an operator who meddles, and a subscriber that restarts.

python -m tests.stress.soak [MINUTES]
"""

import json
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from mmap import PAGESIZE
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from threading import Event

import grpc
import msgpack
import zmq
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from tests.servers import running_server, wait_until
from tests.subscribers import Mirror, Subscriber

NUM_BLOCKS, BLOCK_SIZE, NUM_CLIENTS = 300, 16, 24
FLAGS = (
    f"serve m --force-dummy-tokenizer --kv-cache-size {NUM_BLOCKS} --max-model-len 8192 --max-num-seqs 16 "
    "--max-loras 2 --max-num-batched-tokens 512 --step-overhead 2ms --enable-sleep-mode --server-dev-mode"
)
ADAPTERS = [f"adapter-{number}" for number in range(4)]
TIMINGS = [
    {"latency-calculator": "linear"},
    {"latency-calculator": "constant", "time-to-first-token": "9ms", "inter-token-latency": "2ms"},
]
UNKNOWN_ADAPTER, ASLEEP = 404, 503


def make_request(rng):
    """Its path, its body, and what a whole reply to it holds."""
    text = f"topic {rng.randrange(9)} " * rng.choice([4, 200]) + " ".join(map(str, rng.choices(range(10**6), k=60)))
    length, stream = rng.choice([1, 20, 300]), rng.random() < 0.6
    common = {"model": rng.choice(["m"] * 8 + ADAPTERS), "stream": stream}
    messages, limits = [{"role": "user", "content": text}], {"max_tokens": length, "ignore_eos": rng.random() < 0.5}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}
    token_ids = [rng.randrange(3)] * 300 + rng.choices(range(999), k=40)
    path, body, ending = rng.choice(
        [
            ("/v1/completions", {"prompt": text, "n": rng.choice([1, 3]), **limits}, "[DONE]"),
            ("/v1/completions", {"prompt": token_ids, "logprobs": 5, **limits}, "[DONE]"),
            ("/v1/chat/completions", {"messages": messages, **limits}, "[DONE]"),
            ("/v1/chat/completions", {"messages": messages, "tools": [tool], "max_tokens": length}, "[DONE]"),
            ("/v1/responses", {"input": text, "max_output_tokens": length}, '"usage":{'),
            ("/v1/messages", {"messages": messages, "max_tokens": length}, "message_stop"),
            ("/inference/v1/generate", {"token_ids": token_ids, "sampling_params": limits}, "[DONE]"),
            ("/v1/embeddings", {"input": text}, '"embedding"'),
        ]
    )
    return path, common | body, ending if stream else "}"


def over_http(server, rng):
    path, body, ending = make_request(rng)
    with closing(server.send("POST", path, body)) as connection:
        if (
            manner := rng.choices(["answered", "left at once", "left midway", "dawdled"], [7, 1, 1, 1])[0]
        ) == "dawdled":
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            time.sleep(0.5)
        elif manner == "left at once":
            return manner
        with connection.getresponse() as response:
            if response.status in (UNKNOWN_ADAPTER, ASLEEP):
                return f"refused with {response.status}"
            text = response.read(300 if manner == "left midway" else None).decode(errors="ignore")
            assert response.status == 200, (path, text)
            assert manner == "left midway" or ending in text, (path, text[-300:])
    return manner


def over_grpc(stub, rng):
    prompt = {"input_ids": [rng.randrange(3)] * 300 + rng.choices(range(999), k=40)}
    request = vllm_engine_pb2.GenerateRequest(tokenized=prompt, stream=True, sampling_params={"max_tokens": 50})
    replies = stub.Generate(request, timeout=30)
    try:
        if rng.random() < 0.3:
            next(replies)
            replies.cancel()
            return "gRPC cancelled"
        assert list(replies)[-1].HasField("complete")
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.UNAVAILABLE or "sleep" not in error.details():
            raise
        return "gRPC refused"
    return "gRPC answered"


def client(server, rng, stop):
    outcomes = Counter()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        while not stop.is_set():
            outcomes[over_grpc(stub, rng) if rng.random() < 0.1 else over_http(server, rng)] += 1
    return outcomes


def operator(server, rng, stop):
    actions = Counter()
    while not stop.wait(0.2):
        adapter = {"lora_name": rng.choice(ADAPTERS), "lora_path": "/adapters"}
        path, body = rng.choice(
            [("/v1/load_lora_adapter", adapter)] * 5
            + [("/v1/unload_lora_adapter", adapter)] * 2
            + [("/admin/config", rng.choice(TIMINGS)), ("/sleep", None)]
            + [("/reset_prefix_cache?reset_running_requests=true", None)]
        )
        assert server.post(path, body).status < 500
        if path == "/sleep":
            time.sleep(0.05)
            assert server.post("/wake_up").status == 200
        assert server.get("/metrics").status == 200
        actions[path] += 1
    return actions


class Follower:
    """Mirrors the cache from live events, and fills each gap from the replay socket, as llm-d's router would."""

    def __init__(self, endpoint, replay_endpoint):
        self._endpoint, self._replay_endpoint = endpoint, replay_endpoint
        self._next = 0
        self.mirror = Mirror()

    def run(self, rng, stop):
        counts = Counter()
        while not stop.wait(rng.random()):
            counts["subscriber restarts"] += 1
            with Subscriber(self._endpoint) as subscriber:
                until = time.monotonic() + 2 * rng.random()
                while time.monotonic() < until:
                    if subscriber.socket.poll(50):
                        _, number, batch = subscriber.receive()
                        self.catch_up() if number > self._next else self._apply(number, batch)
        return counts

    def catch_up(self):
        with zmq.Context.instance().socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 20_000
            dealer.connect(self._replay_endpoint)
            dealer.send_multipart([b"", self._next.to_bytes(8)])
            while (frames := dealer.recv_multipart())[-1]:
                self._apply(int.from_bytes(frames[2]), msgpack.unpackb(frames[3]))

    def _apply(self, number, batch):
        assert number <= self._next, "a batch is lost"
        if number == self._next:
            self._next += 1
            for event in batch[1]:
                self.mirror.apply(event)
            self.mirror.blocks = +self.mirror.blocks


def soak(seconds, seed=0):
    """Return what happened, and the server's memory in MiB at twenty even times."""
    with TemporaryDirectory() as folder:
        endpoint, replay_endpoint = f"ipc://{folder}/events", f"ipc://{folder}/replay"
        events = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": replay_endpoint}
        with running_server(FLAGS, "--kv-events-config", json.dumps(events)) as server:
            follower = Follower(endpoint, replay_endpoint)
            counts, memory = _load(server, follower, seconds, seed)
            counts["preemptions"] = int(server.metric("num_preemptions_total"))
            _verify_nothing_is_left(server, follower)
    return counts, memory


def _load(server, follower, seconds, seed):
    stop, memory = Event(), []
    with ThreadPoolExecutor(NUM_CLIENTS + 2) as pool:
        actors = [pool.submit(client, server, Random(f"{seed}/{index}"), stop) for index in range(NUM_CLIENTS)]
        actors += [pool.submit(operator, server, Random(seed), stop), pool.submit(follower.run, Random(seed), stop)]
        try:
            while len(memory) < 20 and not any(actor.done() for actor in actors):
                time.sleep(seconds / 20)
                memory.append(int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * PAGESIZE >> 20)
        finally:
            stop.set()
        return sum((actor.result() for actor in actors), Counter()), memory


def _verify_nothing_is_left(server, follower):
    """A prompt as large as the cache fits only if no block has leaked, and evicts all that the cache holds.

    So the mirror equalled the cache if it knows each evicted block, and is left with none of those that it had.
    """
    wait_until(lambda: not server.metric("num_requests_running") + server.metric("num_requests_waiting"))
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.complete(list(range(10**6, 10**6 + 999)), max_tokens=1).status == 200
    follower.catch_up()
    before = set(follower.mirror.blocks)
    assert server.complete([2**31] * (NUM_BLOCKS * BLOCK_SIZE), max_tokens=1).status == 200
    follower.catch_up()
    assert before
    assert (follower.mirror.blocks.total(), before & set(follower.mirror.blocks)) == (NUM_BLOCKS, set())


if __name__ == "__main__":
    happened, mebibytes = soak(60 * float(sys.argv[1]) if sys.argv[1:] else 20 * 60)
    print(*(f"{count:10,} {what}" for what, count in happened.most_common()), sep="\n")
    print("MiB:", *mebibytes)
    assert max(mebibytes[15:]) <= 1.05 * max(mebibytes[5:10]), "memory grows"
