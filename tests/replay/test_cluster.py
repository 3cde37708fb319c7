"""Mooncake traces, sessions, routers and reports. The exact figures are those of NVIDIA Dynamo 1.6.1."""

import gzip
import json
from random import Random

import pytest

from tests.servers import run_command


def row(timestamp, num_in, num_out, hash_ids, **more):
    return {"timestamp": timestamp, "input_length": num_in, "output_length": num_out, "hash_ids": list(hash_ids)} | more


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def shared_prefixes(num_rows):
    rng = Random(0)
    return [
        row(40 * at, 2400, 30, [group := rng.randrange(12), group, group, group, 100 + at]) for at in range(num_rows)
    ]


@pytest.fixture
def replay(tmp_path):
    def replay(trace, flags=""):
        (tmp_path / "trace").write_bytes(trace if isinstance(trace, bytes) else as_lines(trace))
        outputs = ("--report-json", tmp_path / "report", "--report-jsonl", tmp_path / "requests")
        done = run_command("replay", tmp_path / "trace", "--block-size", 64, *outputs, *flags.split())
        if done.returncode:
            assert [path.name for path in tmp_path.iterdir()] == ["trace"]
            return done.stderr
        report = json.loads((tmp_path / "report").read_text())
        del report["wall_time_ms"]
        return report | {"requests": [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]}

    return replay


def since_arrival(report, key):
    return [request[key] - request["arrival_ms"] for request in report["requests"]]


ONE = [row(0, 1000, 10, [1, 2])]
CROWDED = [row(0, 512, 400, [1]), row(1, 512, 400, [2])]


@pytest.mark.parametrize(
    ("rows", "flags", "first_tokens", "last_tokens"),
    [
        (ONE, "", [32.1059], [84.2315]),
        (ONE, "--speedup-ratio 2 --decode-speedup-ratio 2", [16.0529], [29.0843]),
        ([row(0, 10_000, 2, range(20))], "", [214.4662], [220.7190]),
        ([row(0, 1024, 2, [1, 2]), row(1000, 1024, 2, [1, 2])], "", [32.4907, 17.4749], None),
        ([*ONE, row(40, 10_000, 2, range(10, 30))], "", [32.1059, 229.7331], [299.2047, 236.0372]),
        (CROWDED, "--kv-cache-size 24", None, [12335.0013, 16301.3924]),
        (CROWDED, "--kv-cache-size 24 --preemption-mode fifo", None, [16302.3924, 12360.3113]),
    ],
    ids=["one", "speedups", "chunking", "full hit", "prefill during decode", "lifo", "fifo"],
)
def test_latencies(rows, flags, first_tokens, last_tokens, replay):
    report = replay(rows, flags)
    for key, expected in (("first_token_ms", first_tokens), ("last_token_ms", last_tokens)):
        assert expected is None or since_arrival(report, key) == pytest.approx(expected, abs=0.0002)


def test_the_report_adds_up(replay):
    rows = [row(0, 600, 3, [1, 2]), row(100, 600, 1, [1, 3]), row(100, 10**6, 1, range(2000)), row(100, 5, 0, [1])]
    report = replay(rows, "--step-overhead 10ms")
    assert [request["terminal_status"] for request in report["requests"]].count("rejected") == 2
    expected = {
        "completed_requests": 2,
        "num_steps": 4,
        "duration_ms": 110,
        "prefix_cache_reused_ratio": 512 / 1200,
        "mean_e2e_latency_ms": 20,
        "std_e2e_latency_ms": 10,
        "median_e2e_latency_ms": 30,
        "p99_ttst_ms": 10,
        "min_output_token_throughput_per_user": 100,
    }
    assert {key: report[key] for key in expected} == expected


def test_every_form_of_a_trace_gives_the_same_report(replay):
    rows = shared_prefixes(6)
    untidy = [r | {"timestamp": str(r["timestamp"] + 1_700_000_000_000), "input_length": 2400.0} for r in rows]
    expected = replay(rows)
    assert replay(gzip.compress(as_lines(rows))) == replay(json.dumps(rows, indent=1).encode()) == expected
    shuffled = replay(b"\xef\xbb\xbf\r\n" + as_lines(untidy[::-1]).replace(b"\n", b"\r\n\r\n"))
    assert shuffled | {"requests": None} == expected | {"requests": None}


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        ([*ONE, row(0, 513, 1, [1])], "trace:2: input_length is 513"),
        ([row(0, 1, 1, [1], delay=5)], "trace:1: the first turn"),
        ([row(None, 1, 1, [1])], "trace:1: timestamp"),
        (b"[\n" + as_lines(ONE) + b',\n{"hash_ids": 5}]', "trace:4: hash_ids"),
        (b"[\n" + as_lines(ONE), "trace:3: Invalid JSON"),
        (gzip.compress(as_lines(ONE), mtime=0)[:-9], "cannot read"),
        (b"[]", "holds no requests"),
    ],
)
def test_a_broken_trace_names_its_cause_and_leaves_no_report(trace, cause, replay):
    assert cause in replay(trace)


def test_a_turn_waits_for_the_previous_one_and_its_delay(replay):
    rows = [row(0, 9, 3, [1], session_id="s"), row(None, 9, 1, [1], session_id="s", delay=100), row(7, 9, 1, [2])]
    rows += [row(500, 9, 1, [3], session_id="t"), row(520, 9, 1, [3], session_id="t")]
    report = replay(rows, "--step-overhead 10ms --num-workers 2 --arrival-speedup-ratio 2")
    assert [request["arrival_ms"] for request in report["requests"]] == [0, 3.5, 80, 250, 270]


def test_concurrency_keeps_that_many_sessions_going(replay):
    rows = [row(None, 9, length, [length]) for length in (5, 1, 2, 3)]
    report = replay(rows, "--step-overhead 10ms --replay-concurrency 2")
    assert [(r["arrival_ms"], r["last_token_ms"]) for r in report["requests"]] == [(0, 10), (0, 50), (10, 30), (30, 60)]


@pytest.mark.parametrize("router", ["round_robin", "least_loaded", "kv_router"])
def test_passes_in_bulk_and_one_at_a_time_agree(router, replay):
    """One session of two turns makes the whole replay a closed loop."""
    rows, flags = shared_prefixes(40), f"--num-workers 3 --router-mode {router}"
    late = [row(10**6, 1, 1, [0], session_id="s")] * 2
    assert replay(rows + late, flags)["requests"][:40] == replay(rows, flags)["requests"]


def test_the_routers(replay):
    rows, flags = shared_prefixes(120), "--num-workers 4 --kv-cache-size 200 --router-mode"
    by_turn, by_cache = (replay(rows, f"{flags} {mode}") for mode in ("round_robin", "kv_router"))
    assert [request["worker"] for request in by_turn["requests"]] == [0, 1, 2, 3] * 30
    assert by_cache["prefix_cache_reused_ratio"] > 1.5 * by_turn["prefix_cache_reused_ratio"]
    assert by_cache == replay(rows, f"{flags} kv_router")
    long_and_short = [row(0, 9, 999, [1]), row(1, 9, 1, [2]), row(100, 9, 1, [3])]
    assert [r["worker"] for r in replay(long_and_short, f"{flags} least_loaded")["requests"]] == [0, 1, 1]
