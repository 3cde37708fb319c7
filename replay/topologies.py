"""The way that a request takes through the workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from replay.cluster import Cluster
from replay.requests import LegFactory, Request
from replay.workers import Leg, Pool


class Topology(ABC):
    def __init__(
        self, cluster: Cluster, pools: Sequence[Pool], legs: LegFactory, on_end: Callable[[Request, int], None]
    ) -> None:
        self._cluster = cluster
        self._pools = pools
        self._legs = legs
        self._on_end = on_end

    @abstractmethod
    def start(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None:
        request.is_cancelled = True
        for leg in filter(None, (request.source, request.sink)):
            self._cluster.tell(leg, leg.worker.engine.abort)

    @abstractmethod
    def on_handoff(self, leg: Leg) -> None:
        """`leg` has reserved blocks for KV, or has received it."""

    @abstractmethod
    def on_finish(self, leg: Leg) -> None: ...

    def _start_sink(self, request: Request, *, source_is_ready: bool = True) -> None:
        request.sink = sink = self._legs.create(request, self._pools[-1], self._cluster.now)
        sink.source_is_ready = source_is_ready
        self._cluster.submit(sink, self._pools[-1])


class Aggregated(Topology):
    """One worker does it all."""

    def start(self, request: Request) -> None:
        self._start_sink(request)

    def on_handoff(self, leg: Leg) -> None:
        raise AssertionError("an aggregated worker receives no KV")

    def on_finish(self, leg: Leg) -> None:
        assert leg.finish_time is not None
        self._on_end(leg.request, leg.finish_time)


class SourceFirst(Topology):
    """vLLM and TensorRT-LLM: prefill and hold, reserve the destination, transfer, activate, release the source.

    Each move is made once all passes that end at that instant have ended.
    """

    def start(self, request: Request) -> None:
        self._start_source(request)

    def on_handoff(self, leg: Leg) -> None:
        self._soon(self._after_handoff, leg.request)

    def on_finish(self, leg: Leg) -> None:
        self._soon(self._after_source if leg.worker.pool is self._pools[0] else self._end, leg.request)

    def _after_source(self, request: Request) -> None:
        if request.is_cancelled:
            self._end(request)
        else:
            self._start_sink(request)

    def _after_handoff(self, request: Request) -> None:
        if request.sink and not request.sink.awaits_handoff:
            self._release_source(request)

    def _end(self, request: Request) -> None:
        self._release_source(request)
        self._on_end(request, self._cluster.now)

    def _start_source(self, request: Request) -> None:
        request.source = source = self._legs.create(request, self._pools[0], self._cluster.now)
        source.holds_kv = True
        self._cluster.submit(source, self._pools[0])

    def _release_source(self, request: Request) -> None:
        if request.source and request.release_time is None:
            request.release_time = self._cluster.now
            self._cluster.tell(request.source, request.source.worker.engine.release_kv)

    def _soon(self, move: Callable[[Request], None], request: Request) -> None:
        self._cluster.call_at(self._cluster.now, lambda: move(request))


class DestinationFirst(SourceFirst):
    """SGLang: reserve the destination, prefill and hold, transfer, activate, release the source."""

    def start(self, request: Request) -> None:
        self._start_sink(request, source_is_ready=False)

    def _after_source(self, request: Request) -> None:
        if request.sink and not request.is_cancelled:
            self._cluster.tell(request.sink, request.sink.worker.engine.offer_kv)

    def _after_handoff(self, request: Request) -> None:
        if request.source or request.is_cancelled:
            super()._after_handoff(request)
        else:
            self._start_source(request)


def topology_of(pools: Sequence[Pool]) -> type[Topology]:
    if len(pools) == 1:
        return Aggregated
    return DestinationFirst if pools[0].spec.scheduler.engine_type == "sglang" else SourceFirst
