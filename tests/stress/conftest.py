import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

MEMORY_CAP = 3 << 30


@pytest.fixture
def start_guarded(start, resources):
    """Starts a server with a cap on its memory, whose /health must answer within a second all along."""

    @contextmanager
    def probed(server):
        def probe():
            slowest = 0
            while not stop.wait(0.02):
                sent = time.monotonic()
                assert server.get("/health").status == 200
                slowest = max(slowest, time.monotonic() - sent)
            return slowest

        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        stop = Event()
        with ThreadPoolExecutor(1) as pool:
            prober = pool.submit(probe)
            try:
                yield server
            finally:
                stop.set()
        print(f"/health took up to {prober.result():.2f} s")
        assert prober.result() < 1

    return lambda *flags: resources.enter_context(probed(start(*flags)))
