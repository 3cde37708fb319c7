"""Choosing a request's worker."""

from collections import Counter
from itertools import cycle
from random import Random

from engine.results import StepResult
from engine.sequence import Sequence
from kvcache.events import BlockRemoved, BlockStored
from replay.settings import RouterMode


class Router:
    """Round robin. A subclass is shown what each worker has done, up to the moment of a choice."""

    observes = False
    needs_events = False

    def __init__(self, num_workers: int) -> None:
        self._turns = cycle(range(num_workers))

    def choose(self, seq: Sequence) -> int:
        return next(self._turns)

    def observe(self, worker: int, result: StepResult) -> None:
        pass


class LeastLoadedRouter(Router):
    """The worker with the fewest unfinished requests, and of those the first."""

    observes = True

    def __init__(self, num_workers: int) -> None:
        self._loads = [0] * num_workers

    def choose(self, seq: Sequence) -> int:
        worker = self._loads.index(min(self._loads))
        self._loads[worker] += 1
        return worker

    def observe(self, worker: int, result: StepResult) -> None:
        self._loads[worker] -= len(result.finished)


class _WorkerView:
    """What a router can know of a worker: its KV events, and the requests that it was sent."""

    def __init__(self) -> None:
        self.cached: Counter[int] = Counter()
        self.active: Counter[int] = Counter()
        self.prefills: dict[Sequence, int] = {}  # tokens still thought to need computing


class KVRouter(Router):
    """NVIDIA Dynamo's cost: the blocks that the worker would have to prefill, plus those that it would hold."""

    observes = needs_events = True

    def __init__(self, num_workers: int, block_size: int, rng: Random) -> None:
        self._views = [_WorkerView() for _ in range(num_workers)]
        self._block_size = block_size
        self._rng = rng

    def choose(self, seq: Sequence) -> int:
        keys, size = self._keys(seq), self._block_size
        uncached = [seq.num_prompt_tokens - _prefix_length(keys, view.cached) * size for view in self._views]
        costs = [
            (sum(view.prefills.values()) + num_tokens) / size + len(view.active) - _prefix_length(keys, view.active)
            for view, num_tokens in zip(self._views, uncached, strict=True)
        ]
        least = min(costs)
        worker = self._rng.choice([index for index, cost in enumerate(costs) if cost == least])
        self._views[worker].prefills[seq] = uncached[worker]
        self._views[worker].active.update(keys)
        return worker

    def observe(self, worker: int, result: StepResult) -> None:
        view = self._views[worker]
        for _, events in result.kv_events:
            for event in events:
                if isinstance(event, BlockStored):
                    view.cached.update(event.block_hashes)
                elif isinstance(event, BlockRemoved):
                    _discard(view.cached, event.block_hashes)
        for seq in result.first_tokens + result.finished:
            view.prefills.pop(seq, None)
        for seq in result.finished:
            _discard(view.active, self._keys(seq))

    def _keys(self, seq: Sequence) -> list[int]:
        num_blocks = seq.num_prompt_tokens // self._block_size
        return seq.tokens.keys(num_blocks)[:num_blocks]


def _prefix_length(keys: list[int], known: Counter[int]) -> int:
    return next((index for index, key in enumerate(keys) if key not in known), len(keys))


def _discard(counts: Counter[int], keys: list[int]) -> None:
    for key in keys:
        if (left := counts.pop(key) - 1) > 0:
            counts[key] = left


def create_router(mode: RouterMode, num_workers: int, block_size: int, rng: Random) -> Router:
    if mode == "kv_router":
        return KVRouter(num_workers, block_size, rng)
    return LeastLoadedRouter(num_workers) if mode == "least_loaded" else Router(num_workers)
