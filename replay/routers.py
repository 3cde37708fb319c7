"""Choosing a request's worker."""

import math
from collections import Counter
from itertools import cycle, islice, takewhile
from random import Random

from engine.factory import EngineSpec
from engine.results import StepResult
from engine.sequence import Sequence
from kvcache.events import BlockRemoved, BlockStored
from replay.settings import ClusterSettings, RouterConfig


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
        self.cached: dict[str, Counter[int]] = {"GPU": Counter(), "CPU": Counter()}
        self.active: Counter[int] = Counter()
        self.num_requests = 0
        self.num_partial_blocks = 0
        self.prefills: dict[Sequence, int] = {}  # tokens still thought to need computing
        self.num_prefill_tokens = 0


class KVRouter(Router):
    """NVIDIA Dynamo's cost: the blocks that the worker would have to prefill, plus those that it would hold.

    For prefill workers only the first counts, and for decode workers only the second.
    """

    observes = True

    def __init__(self, config: RouterConfig, spec: EngineSpec, num_workers: int, rng: Random) -> None:
        self._config = config
        self._views = [_WorkerView() for _ in range(num_workers)]
        self._block_size = spec.cache.block_size
        self._rng = rng
        self.needs_events = self._prefills = spec.scheduler.worker_type != "decode"
        self._decodes = spec.scheduler.worker_type != "prefill"

    def choose(self, seq: Sequence) -> int:
        keys = self._keys(seq)
        worker = self._pick([self._cost(view, keys, seq.num_prompt_tokens) for view in self._views])
        view = self._views[worker]
        view.prefills[seq] = seq.num_prompt_tokens - _count_known(keys, view.cached["GPU"]) * self._block_size
        view.num_prefill_tokens += view.prefills[seq]
        view.num_requests += 1
        view.num_partial_blocks += seq.num_prompt_tokens % self._block_size > 0
        view.active.update(keys)
        return worker

    def observe(self, worker: int, result: StepResult) -> None:
        view = self._views[worker]
        for _, events in result.kv_events:
            for event in events:
                if isinstance(event, BlockStored):
                    view.cached[event.medium].update(event.block_hashes)
                elif isinstance(event, BlockRemoved):
                    _discard(view.cached[event.medium], event.block_hashes)
        for seq in result.first_tokens + result.finished:
            view.num_prefill_tokens -= view.prefills.pop(seq, 0)
        for seq in result.finished:
            view.num_requests -= 1
            view.num_partial_blocks -= seq.num_prompt_tokens % self._block_size > 0
            _discard(view.active, self._keys(seq))

    def _cost(self, view: _WorkerView, keys: list[int], num_tokens: int) -> float:
        config = self._config
        cost = config.decode_active_request_weight * view.num_requests
        if self._prefills:
            on_device = _count_known(keys, view.cached["GPU"])
            on_host = _count_known(keys, view.cached["CPU"], on_device) if view.cached["CPU"] else 0
            credit = config.overlap_score_credit * on_device + config.host_cache_hit_weight * on_host
            cost += config.prefill_load_scale * max(
                0, (view.num_prefill_tokens + num_tokens) / self._block_size - credit
            )
        if self._decodes:
            cost += len(view.active) + view.num_partial_blocks + len(keys) - _count_known(keys, view.active)
        return cost

    def _pick(self, costs: list[float]) -> int:
        least = min(costs)
        if spread := (max(costs) - least) * self._config.router_temperature:
            return self._rng.choices(range(len(costs)), [math.exp((least - cost) / spread) for cost in costs])[0]
        return self._rng.choice([index for index, cost in enumerate(costs) if cost == least])

    def _keys(self, seq: Sequence) -> list[int]:
        num_blocks = seq.num_prompt_tokens // self._block_size
        return seq.tokens.keys(num_blocks)[:num_blocks]


def _count_known(keys: list[int], known: Counter[int], start: int = 0) -> int:
    return len(list(takewhile(known.__contains__, islice(keys, start, None))))


def _discard(counts: Counter[int], keys: list[int]) -> None:
    for key in keys:
        if (left := counts.pop(key) - 1) > 0:
            counts[key] = left


def create_router(settings: ClusterSettings, spec: EngineSpec, num_workers: int, rng: Random) -> Router:
    if num_workers == 1 or settings.router_mode == "round_robin":
        return Router(num_workers)
    if settings.router_mode == "least_loaded":
        return LeastLoadedRouter(num_workers)
    return KVRouter(settings.router_config or RouterConfig(), spec, num_workers, rng)
