"""Totals and distributions, under the names of NVIDIA Dynamo's replay."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from operator import mul

from engine.duration import MILLISECOND
from replay.results import Results

FORMAT_VERSION = 1
Report = dict[str, float | None]

_QUANTILES = {"min": 0, "median": 0.5, "p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1}


def summarize(results: Results, wall_time_s: float) -> Report:
    statuses = Counter(record.terminal_status for record in results.requests)
    completed = [record for record in results.requests if record.terminal_status == "completed"]
    num_input, num_output = sum(r.input_length for r in completed), sum(r.output_length for r in completed)
    duration_ms = max(record.last_token_ms or 0 for record in results.requests)
    seconds = duration_ms / 1000
    report: Report = {
        "format_version": FORMAT_VERSION,
        "num_requests": len(results.requests),
        **{f"{status}_requests": statuses[status] for status in ("completed", "cancelled", "rejected")},
        "total_input_tokens": num_input,
        "total_output_tokens": num_output,
        "num_steps": results.num_steps,
        "num_preemptions": results.num_preemptions,
        "duration_ms": duration_ms,
        "wall_time_ms": wall_time_s * 1000,
        "decode_worker_seconds": seconds * results.num_workers,
        "request_throughput_rps": _ratio(len(completed), seconds),
        "input_throughput_tok_s": _ratio(num_input, seconds),
        "output_throughput_tok_s": _ratio(num_output, seconds),
        "total_throughput_tok_s": _ratio(num_input + num_output, seconds),
        "prefix_cache_reused_ratio": _ratio(sum(r.reused_tokens for r in completed), num_input),
        "first_admission_prefix_cache_reused_ratio": _ratio(
            sum(r.first_admission_reused_tokens for r in completed), num_input
        ),
    }
    samples: dict[str, Counter[float]] = {name: Counter() for name in ("ttft", "ttst", "tpot", "e2e_latency")}
    for record in completed:
        first, last = record.first_token_ms or 0, record.last_token_ms or 0
        samples["ttft"][first - record.arrival_ms] += 1
        samples["e2e_latency"][last - record.arrival_ms] += 1
        if record.second_token_ms is not None:
            samples["ttst"][record.second_token_ms - first] += 1
            samples["tpot"][(last - first) / (record.output_length - 1)] += 1
    for name, counts in samples.items():
        report |= _describe(f"{name}_ms", counts)
    gaps_ms = {gap / MILLISECOND: times for gap, times in results.token_gaps.items()}
    rates = {1000 / gap: times for gap, times in gaps_ms.items() if gap}
    return report | _describe("itl_ms", gaps_ms) | _describe("output_token_throughput_per_user", rates)


def _ratio(amount: float, total: float) -> float | None:
    return amount / total if total else None


def _describe(name: str, counts: Mapping[float, int]) -> Report:
    """A percentile is the sample at the nearest rank, and the deviation is that of the population."""
    if not counts:
        return dict.fromkeys(f"{statistic}_{name}" for statistic in ("mean", "std", *_QUANTILES))
    values = sorted(counts)
    weights = [counts[value] for value in values]
    ranks = list(accumulate(weights))
    mean = math.fsum(map(mul, values, weights)) / ranks[-1]
    variance = math.fsum(map(mul, [(value - mean) ** 2 for value in values], weights)) / ranks[-1]
    described: Report = {f"mean_{name}": mean, f"std_{name}": math.sqrt(variance)}
    for statistic, share in _QUANTILES.items():
        described[f"{statistic}_{name}"] = values[bisect_right(ranks, math.floor((ranks[-1] - 1) * share + 0.5))]
    return described


def as_table(report: Report) -> str:
    def show(key: str, form: str, scale: float = 1) -> str:
        return "-" if (value := report[key]) is None else format(value * scale, form)

    totals = {
        "Completed requests": show("completed_requests", ","),
        "Cancelled requests": show("cancelled_requests", ","),
        "Rejected requests": show("rejected_requests", ","),
        "Prompt tokens": show("total_input_tokens", ","),
        "Output tokens": show("total_output_tokens", ","),
        "Prefix cache hit rate": show("first_admission_prefix_cache_reused_ratio", ".1%"),
        "Forward passes": show("num_steps", ","),
        "Preemptions": show("num_preemptions", ","),
        "Simulated time": show("duration_ms", ",.3f", 0.001) + " s",
    }
    statistics = ("mean", "median", "p90", "p99")
    lines = [f"{name:<24}{value:>14}" for name, value in totals.items()]
    lines += ["", f"{'Latency in ms':<24}" + "".join(f"{statistic:>14}" for statistic in statistics)]
    for title, name in (("Time to first token", "ttft"), ("Between tokens", "itl"), ("End to end", "e2e_latency")):
        lines.append(f"{title:<24}" + "".join(f"{show(f'{stat}_{name}_ms', ',.1f'):>14}" for stat in statistics))
    return "\n".join(lines)
