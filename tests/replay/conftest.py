import json

import pytest

from tests.servers import run_command
from tests.traces import as_lines


@pytest.fixture
def replay(tmp_path):
    """Gives the report with the requests in it, or the error. Without a trace, the load is synthetic."""

    def replay(trace, flags="", *more):
        arguments = ["--report-json", tmp_path / "report", "--report-jsonl", tmp_path / "requests"]
        if trace is not None:
            (tmp_path / "trace").write_bytes(trace if isinstance(trace, bytes) else as_lines(trace))
            arguments.append(tmp_path / "trace")
        if "engine-args" not in flags + str(more):
            arguments += ["--block-size", 64]
        before = set(tmp_path.iterdir())
        done = run_command("replay", *arguments, *flags.split(), *more)
        if done.returncode:
            assert (done.returncode, set(tmp_path.iterdir())) == (2, before), done.stderr
            return done.stderr
        report = json.loads((tmp_path / "report").read_text())
        del report["wall_time_ms"], report["processed_tokens_per_s"], report["processed_output_tokens_per_s"]
        return report | {"requests": [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]}

    return replay
