"""What ten times the cache, the queue or the prompt does to the CPU time for each unit of work. 1 is nothing."""

from benchmarks.cpu_cost import Figures, per_long_request, per_request
from benchmarks.harness import completion, serving, words


def measure(command: str) -> Figures:
    def with_cache(num_blocks: int) -> float:
        with serving(command, kv_cache_size=num_blocks) as server:
            return per_long_request(server, num_blocks=num_blocks)[1]

    def with_queue(length: int) -> float:
        with serving(command, max_num_seqs=8, max_waiting_queue_length=10_000, time_to_first_token="1ms") as server:
            requests = [completion(words(64), 16) for _ in range(12_000)]
            return per_request(server, requests, length, seconds=30)

    def with_prompt(num_words: int) -> float:
        with serving(command, max_model_len=100_000) as server:
            return per_long_request(server, num_words)[1] / num_words

    yield "cache of 16,384 blocks, times ten", with_cache(163_840) / with_cache(16_384)
    yield "queue of 200, times ten", with_queue(2000) / with_queue(200)
    yield "prompt of 8,000 words, times ten", with_prompt(80_000) / with_prompt(8000)
