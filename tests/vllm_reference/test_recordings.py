import json
from pathlib import Path

import pytest

from tests.servers import COMMAND
from tests.vllm_reference import check_http, check_steps

RECORDINGS = Path(__file__).parent / "recordings"


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("steps/*.json.gz")), ids=lambda path: path.name)
def test_every_step_equals_vllms(path):
    assert check_steps.difference(COMMAND, path) is None


@pytest.mark.usefixtures("hub_model")
@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("http*.json")), ids=lambda path: path.name)
def test_every_answer_event_and_metric_equals_vllms(path):
    recording = json.loads(path.read_text())
    seen = check_http.observe(COMMAND, recording)
    assert list(check_http.differences(recording["answers"], seen)) == []
