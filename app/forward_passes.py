"""Publishes the load of each forward pass over ZMQ, for autoscalers that read NVIDIA Dynamo's format."""

import threading
from itertools import count

import msgpack
import zmq

from engine.core import Engine
from engine.duration import SECOND
from engine.load import PassLoad
from engine.results import Passes
from kvcache.publisher import EndpointError, attach, is_bind_endpoint

_HEARTBEAT_S = 1


class ForwardPassPublisher:
    def __init__(self, endpoint: str, engine: Engine, worker_id: str, rank: int) -> None:
        self._engine, self._worker_id, self._rank = engine, worker_id, rank
        self._counter = count()
        self._was_busy = False  # since the last beat
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        try:
            attach(self._socket, endpoint, bind=is_bind_endpoint(endpoint), purpose="forward-pass metrics")
        except EndpointError:
            self._context.destroy(linger=0)
            raise
        engine.measures_passes = True
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heart.start()

    def publish(self, runs: list[Passes]) -> None:
        self._was_busy = True
        for passes in runs:
            for time, load in passes.loads():
                self._send(load, time / SECOND)

    def close(self) -> None:
        self._closed.set()
        self._heart.join()
        self._context.destroy(linger=0)

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            if not (self._was_busy or self._engine.num_unfinished):
                self._send(PassLoad.idle(), 0.0)
            self._was_busy = False

    def _send(self, load: PassLoad, seconds: float) -> None:
        with self._lock:
            number = next(self._counter)
            payload = msgpack.packb(load.as_metrics(self._worker_id, self._rank, number, seconds))
            self._socket.send_multipart([b"", number.to_bytes(8), payload])
