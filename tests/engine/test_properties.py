"""Random workloads on random engines. Each seed is one case."""

from collections import Counter
from random import Random

import pytest

from engine.duration import MILLISECOND
from kvcache.scope import CacheScope, LoraAdapter
from kvcache.wire import WireFormat
from tests.engines import FOREVER, CountingPlan, Rig
from tests.subscribers import Mirror

LATENCIES = [
    {},
    {"step_overhead": "3ms", "step_time_per_token": "20us", "step_time_per_context_token": "150ns"},
    {"step_overhead": "1ms"},
    {"time_to_first_token": "40ms"},
    {"prefill_time_per_token": "1ms", "inter_token_latency": "4ms"},
    {"time_to_first_token": "9ms", "inter_token_latency": "4ms", "inter_token_latency_std_dev": "1ms"},
]
SEEDS = range(120)


def loaded_rig(seed):
    """A small engine with 30 overlapping requests, and some aborts, queued up."""
    rng = Random(seed)
    block_size = rng.choice([1, 4, 16])
    rig = Rig(
        num_blocks=rng.choice([130, 200, 500, 4000]) // block_size,
        max_model_len=200,
        block_size=block_size,
        max_num_seqs=rng.choice([2, 5, 32]),
        max_num_batched_tokens=rng.choice([4, 30, 256]),
        long_prefill_token_threshold=rng.choice([0, 0, 10]),
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        enable_prefix_caching=rng.random() < 0.9,
        max_loras=rng.choice([1, 2]),
        prefix_caching_hash_algo="xxh64",
        **LATENCIES[seed % len(LATENCIES)],
    )
    adapters = [None, None, None, *(LoraAdapter(name, name, 1) for name in "xyz")] if rng.random() < 0.3 else [None]
    seqs, calls, now = [], [], 0
    for _ in range(30):
        now += rng.choice([0, 0, 1, 7, 200]) * MILLISECOND
        # Plans count on from 1000, so a prompt that does the same meets blocks that another request's output fills.
        prompt = [rng.randrange(2)] * rng.choice([3, 16, 40]) + list(range(1000, 1000 + rng.choice([0, 0, 5, 33, 60])))
        plan, scope = CountingPlan(length=rng.choice([None, 1, 25])), CacheScope(rng.choice(adapters))
        seqs.append(rig.sequence(prompt, rng.choice([1, 9, 90]), now, plan, scope, rng.randrange(3)))
        calls.append((now, "add", seqs[-1]))
        if rng.random() < 0.15:
            calls.append((now + rng.choice([0, 5, 60]) * MILLISECOND, "abort", seqs[-1]))
    for time, call, seq in sorted(calls, key=lambda call: call[0]):
        rig.engine.add(seq) if call == "add" else rig.engine.abort(seq, time)
    return rig.engine, seqs


def single_steps(engine, **options):
    now = 0
    while now is not None:
        result = engine.step(now, max_work=1, **options)
        yield result
        now = result.wake_at


def history(results, seqs):
    results, index = list(results), {seq: number for number, seq in enumerate(seqs)}
    return {
        "passes": [
            (end, [(index[seq], count) for seq, count in passes.batch.scheduled.items()])
            for result in results
            for passes in result.passes
            for end in passes.ends
        ],
        "events": [(time, event) for result in results for time, events in result.kv_events for event in events],
        "gaps": sum((Counter(result.token_gaps) for result in results), Counter()),
        "iterations": sum((Counter(result.iteration_tokens) for result in results), Counter()),
        "finished": [index[seq] for result in results for seq in result.finished],
        "sequences": [
            (s.output_token_ids(), s.finish_reason, s.num_cached_tokens, s.first_token_time, s.last_token_time)
            for s in seqs
        ],
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_many_steps_at_once_equal_single_steps(seed):
    engine, seqs = loaded_rig(seed)
    one_by_one = history(single_steps(engine), seqs)
    engine, seqs = loaded_rig(seed)
    stops = [*sorted(Random(seed).sample(range(2000 * MILLISECOND), 5)), FOREVER]
    assert history(map(engine.step, stops), seqs) == one_by_one


def test_the_workloads_reach_the_paths_under_test():
    passes = [passes for seed in SEEDS for passes in loaded_rig(seed)[0].step(FOREVER).passes]
    assert sum(len(run.ends) > 10 for run in passes) > 50
    assert sum(len(run.batch.preempted) for run in passes) > 50


@pytest.mark.parametrize("realtime", [False, True])
@pytest.mark.parametrize("seed", SEEDS[:60])
def test_blocks_are_conserved_and_the_events_mirror_the_cache(seed, realtime):
    engine, seqs = loaded_rig(seed)
    pool, mirror, num_generated = engine.cache.pool, Mirror(), 0
    for result in single_steps(engine, realtime=realtime):
        num_generated += result.num_generated_tokens
        for _, events in result.kv_events:
            for event in events:
                mirror.apply(WireFormat().as_map(event))
        if result.passes:
            held = {block for seq in seqs for block in seq.table.blocks}
            assert len(held) + pool.num_free_blocks == pool.num_blocks
            assert len(engine.scheduler.running_loras) <= engine.scheduler.settings.max_loras
        if result.finished and result.passes:
            assert +mirror.blocks == Counter(pool.cached_keys())
    assert all(seq.finish_reason for seq in seqs)
    assert num_generated == sum(seq.num_output_tokens for seq in seqs)
    assert (engine.num_unfinished, pool.num_free_blocks) == (0, pool.num_blocks)
    assert +mirror.blocks == Counter(pool.cached_keys())
