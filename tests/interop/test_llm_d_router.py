import json
import subprocess
from pathlib import Path

from tests.servers import COMMAND, environment


def test_the_routers_index_follows_our_kv_events():
    """The checks are in Go, because they import the router."""
    result = subprocess.run(
        ["go", "test", "-count=1", "-timeout=5m"],
        cwd=Path(__file__).with_name("router"),
        env=environment(SIMULATOR=json.dumps(COMMAND)),
        timeout=900,
    )
    assert result.returncode == 0
