"""The fit is tested on a virtual clock, and the command against a server."""

from random import Random

import numpy as np
import pytest
import yaml

from app.calibration.client import Timing
from app.calibration.model import calibrate
from app.replay.scenario import SECTIONS, load_scenario
from app.settings.command_line import parse_command_line
from engine.duration import MILLISECOND
from tests.engines import CountingPlan, Rig
from tests.servers import free_port, run_command

KNOWN = {
    "step_overhead": "12ms",
    "step_time_per_token": "60us",
    "step_time_per_context_token": "90ns",
    "frontend_overhead": "4ms",
}


def measure(count, length, **settings):
    rig, rng = Rig(num_blocks=10**5, max_model_len=9999, **KNOWN, **settings), Random(count)
    spacing = 9 * MILLISECOND if count > 1 else 10**11
    times = [round((index + rng.random() / 2) * spacing) for index in range(max(count, 4))]
    seqs = [rig.sequence([index] * length, 48, time, CountingPlan()) for index, time in enumerate(times)]
    for seq in seqs:
        rig.engine.add(seq)
    rig.engine.step(10**13)
    return [Timing(seq.arrival_time, seq.first_token_time, seq.last_token_time, length, 48) for seq in seqs]


@pytest.mark.parametrize("hidden", [{}, {"max_num_seqs": 4}, {"max_num_batched_tokens": 512}])
def test_known_settings_are_recovered(hidden):
    loads = [measure(*load, **hidden) for load in [(1, 32), (1, 2000), (8, 32), (8, 2000), (32, 32), (16, 2000)]]
    calibration = calibrate(load_scenario(parse_command_line([]), SECTIONS), loads, round_trip=0)
    assert calibration.scheduler == hidden
    assert calibration.times == pytest.approx([12e6, 60e3, 90, 4e6], rel=0.05)
    assert np.abs(calibration.errors([measure(20, 700, **hidden), measure(1, 500)], 0)).max() < 0.02


def test_the_file_serves_and_replays(start, tmp_path):
    server, path = start("serve m --force-dummy-tokenizer --api-key k --step-overhead 2ms"), tmp_path / "pace.yaml"
    flags = [
        "--config-out",
        path,
        "--max-concurrency",
        4,
        "--time-limit",
        "30s",
        "--max-input-tokens",
        200,
        "--max-num-seqs",
        9,
    ]
    refused = run_command("calibrate", server.url, *flags)
    assert (refused.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "answered 401" in refused.stderr

    done = run_command("calibrate", f"{server.url}/v1", "--api-key", "k", *flags)
    assert "Mean error on the loads held out" in done.stdout, done.stderr
    assert yaml.safe_load(path.read_text()).items() >= {"format-version": 1, "max-num-seqs": 9}.items()
    assert "linear: step-" in start(f"serve m --force-dummy-tokenizer --config {path}").log
    replayed = run_command("replay", "examples/chats.jsonl", "--config", path)
    assert (replayed.returncode, replayed.stderr) == (0, "")

    path.write_text("format-version: 2")
    assert "this release reads 1" in run_command("replay", "examples/chats.jsonl", "--config", path).stderr


def test_it_stops_at_the_time_limit(start, tmp_path):
    server = start("serve m --force-dummy-tokenizer --stall-stream-after-tokens 1")
    done = run_command("calibrate", server.url, "--time-limit", "1s", "--config-out", tmp_path / "pace.yaml")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "not done within --time-limit" in done.stderr


def test_a_server_without_a_pace(server, tmp_path):
    assert "no pace to measure" in run_command("calibrate", server.url, "--config-out", tmp_path / "pace.yaml").stderr


def test_nobody_listens(tmp_path):
    done = run_command("calibrate", f"127.0.0.1:{free_port()}", "--config-out", tmp_path / "pace.yaml")
    assert "no answer from" in done.stderr
