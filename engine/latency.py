"""Latency models: what replaces the forward pass."""

from collections.abc import Iterator
from itertools import count, repeat
from random import Random

from engine.duration import MILLISECOND
from engine.results import Batch
from engine.settings import LatencySettings


class LatencyModel:
    """Charges only for KV transfers. A subclass adds either the passes or each request's tokens."""

    times_passes = False
    nominal_gap = 0  # between one sequence's tokens, before load and chance
    is_steady = True  # neither of which changes it

    def __init__(self, settings: LatencySettings, rng: Random) -> None:
        self._settings = settings
        self._rng = rng

    def transfer_delay(self, num_prompt_tokens: int) -> int:
        settings = self._settings
        if settings.has_fixed_transfer_time:
            return draw_delay(settings.kv_cache_transfer_latency, settings.kv_cache_transfer_latency_std_dev, self._rng)
        mean = settings.kv_cache_transfer_time_per_token * num_prompt_tokens
        return draw_delay(mean, settings.kv_cache_transfer_time_std_dev, self._rng)

    def pass_time(self, batch: Batch) -> int:
        return 0

    def decode_pass_times(self, num_seqs: int, num_context_tokens: int) -> Iterator[int]:
        """`pass_time` of this pass, in which every sequence decodes, and of all such passes after it."""
        return repeat(0)

    def prefill_delay(self, num_uncached_tokens: int, num_running: int) -> int:
        return 0

    def decode_delay(self, num_running: int) -> int:
        return 0


class LinearLatency(LatencyModel):
    """A pass takes longer the more it computes and attends to, so stalls and saturation arise by themselves."""

    def __init__(self, settings: LatencySettings, rng: Random) -> None:
        super().__init__(settings, rng)
        self._overhead = settings.step_overhead
        self._per_token = settings.step_time_per_token
        self._per_context_token = settings.step_time_per_context_token
        self.times_passes = bool(self._overhead or self._per_token or self._per_context_token)

    def pass_time(self, batch: Batch) -> int:
        return self._time(sum(batch.scheduled.values()), sum(seq.num_computed_tokens for seq in batch.scheduled))

    def decode_pass_times(self, num_seqs: int, num_context_tokens: int) -> Iterator[int]:
        return count(self._time(num_seqs, num_context_tokens), self._per_context_token * num_seqs)

    def _time(self, num_tokens: int, num_context_tokens: int) -> int:
        return self._overhead + self._per_token * num_tokens + self._per_context_token * num_context_tokens


class PolynomialLatency(LatencyModel):
    """The curves of NVIDIA Dynamo's mocker, in milliseconds. They stand for no particular model or GPU."""

    times_passes = True

    def __init__(self, settings: LatencySettings, num_cache_tokens: int, rng: Random) -> None:
        super().__init__(settings, rng)
        self._num_cache_tokens = num_cache_tokens
        self._prefill_scale = MILLISECOND / settings.speedup_ratio
        self._decode_scale = self._prefill_scale / settings.decode_speedup_ratio

    def pass_time(self, batch: Batch) -> int:
        num_prefills = starts = ends = num_context_tokens = 0
        for seq, num_tokens in batch.scheduled.items():
            # After a preemption, recomputing nothing but output counts as decoding.
            if (start := seq.num_computed_tokens - num_tokens) < seq.num_prompt_tokens:
                num_prefills += 1
                starts += start
                ends += seq.num_computed_tokens
            else:
                num_context_tokens += seq.num_tokens
        # The curve is for a batch of equal prompts, so it is given the mean one.
        num_tokens = num_prefills and num_prefills * (ends // num_prefills - starts // num_prefills)
        return self._prefill_time(num_tokens) + (num_context_tokens and self._decode_time(num_context_tokens))

    def decode_pass_times(self, num_seqs: int, num_context_tokens: int) -> Iterator[int]:
        return map(self._decode_time, count(num_context_tokens, num_seqs))

    def _prefill_time(self, num_tokens: int) -> int:
        return num_tokens and round(
            ((4.209989e-7 * num_tokens + 1.518344e-2) * num_tokens + 16.50142) * self._prefill_scale
        )

    def _decode_time(self, num_context_tokens: int) -> int:
        usage = num_context_tokens / self._num_cache_tokens if num_context_tokens < self._num_cache_tokens else 1.0
        return round(((-25.74 * usage + 54.01) * usage + 5.74) * self._decode_scale)


class RequestLatency(LatencyModel):
    """llm-d-inference-sim's formulas. Each sequence has its own delays, so no prefill stalls another's stream."""

    def __init__(self, settings: LatencySettings, max_num_seqs: int, rng: Random) -> None:
        super().__init__(settings, rng)
        constant = settings.calculator == "constant"
        self._prefill_overhead = settings.time_to_first_token if constant else settings.prefill_overhead
        self._prefill_per_token = 0 if constant else settings.prefill_time_per_token
        self._prefill_std_dev = settings.time_to_first_token_std_dev if constant else settings.prefill_time_std_dev
        self.nominal_gap = settings.inter_token_latency
        self._gap_std_dev = settings.inter_token_latency_std_dev
        self._slowdown_per_seq = (settings.time_factor_under_load - 1) / max(max_num_seqs - 1, 1)
        self.is_steady = not (self._gap_std_dev or self._slowdown_per_seq)

    def prefill_delay(self, num_uncached_tokens: int, num_running: int) -> int:
        mean = self._prefill_overhead + self._prefill_per_token * num_uncached_tokens
        return mean and self._draw(mean, self._prefill_std_dev, num_running)

    def decode_delay(self, num_running: int) -> int:
        return self.nominal_gap if self.is_steady else self._draw(self.nominal_gap, self._gap_std_dev, num_running)

    def _draw(self, idle_mean: int, std_dev: int, num_running: int) -> int:
        return draw_delay(idle_mean * (1 + self._slowdown_per_seq * (num_running - 1)), std_dev, self._rng)


def draw_delay(mean: float, std_dev: int, rng: Random) -> int:
    """Normally distributed, but within 70% of the mean."""
    return round(min(max(rng.gauss(mean, std_dev), 0.3 * mean), 1.7 * mean) if std_dev else mean)
