import re

from tests.servers import read_reply

FLAGS = "serve m --force-dummy-tokenizer"


def test_a_request_is_counted_by_the_time_its_reply_ends_and_whole_numbers_have_no_point(start):
    server = start(FLAGS)
    for count in (1, 2):
        server.complete(list(range(40)), max_tokens=5, ignore_eos=True, stream=count == 2)
        text = server.get("/metrics").text
        assert f'vllm:e2e_request_latency_seconds_count{{engine="0",model_name="m"}} {count}\n' in text
    assert server.metric("prefix_cache_queries_total") == 80
    assert server.metric("prefix_cache_hits_total") == 32
    assert server.metric("prompt_tokens_by_source_total", source="local_compute") == 48
    assert server.metric("generation_tokens_total") == 10
    assert server.metric("inter_token_latency_seconds_count") == 8
    assert server.metric("iteration_tokens_total_sum") == 58
    assert server.metric("request_success_total", finished_reason="length") == 2
    assert server.metric("request_generation_tokens_bucket", le="5.0") == 2
    assert server.metric("request_generation_tokens_bucket", le="2.0") == 0


def test_every_series_is_there_from_start_up(start):
    server = start(FLAGS)

    def series():
        return set(re.findall(r"^(vllm:.*) \S+$", server.get("/metrics").text, re.MULTILINE))

    before = series()
    server.chat("hi")
    server.complete("hi", n=2)
    assert series() == before
    assert (server.metric("request_params_n_count"), server.metric("request_params_n_sum")) == (2, 3)


def test_latencies_run_from_arrival_to_the_end_of_the_stream(start):
    server = start(f"{FLAGS} --max-num-seqs 1 --time-to-first-token 50ms --inter-token-latency 10ms")
    server.complete(["a", "b"], max_tokens=21, ignore_eos=True, stream=True)
    assert server.metric("request_decode_time_seconds_sum") == 2 * 0.2
    assert server.metric("request_queue_time_seconds_sum") >= 0.25
    assert server.metric("time_to_first_token_seconds_sum") >= 0.05 + 0.3
    assert server.metric("e2e_request_latency_seconds_sum") >= 0.25 + 0.5


def test_gauges_show_who_runs_and_who_waits_and_why(start, resources):
    server = start(f"{FLAGS} --time-to-first-token 1h --max-num-seqs 2 --kv-cache-size 10 --lora-modules x=/x y=/y")
    for count, model in enumerate("xy", 1):
        resources.callback(server.send("POST", "/v1/completions", {"prompt": [1] * 20, "model": model}).close)
        server.wait_for("num_requests_running" if count == 1 else "num_requests_waiting", 1)
    assert server.metric("num_requests_waiting_by_reason", reason="deferred") == 1
    assert round(server.metric("kv_cache_usage_perc"), 9) == 0.2
    [info] = server.samples("vllm:lora_requests_info")
    assert info.labels == {"max_lora": "1", "running_lora_adapters": "x", "waiting_lora_adapters": "y"}


def test_preemptions_are_counted_and_every_request_still_ends(start):
    server = start(f"{FLAGS} --kv-cache-size 8 --max-model-len 128 --step-overhead 1ms")
    body = {"prompt": ["a", "b", "c"], "max_tokens": 100, "ignore_eos": True}
    assert read_reply(server.send("POST", "/v1/completions", body)).json["usage"]["completion_tokens"] == 300
    assert server.metric("num_preemptions_total") == server.metric("request_num_preemptions_sum") > 0


def test_a_models_name_stays_text_in_labels(start):
    name = 'a"b\\c\n%s{é}'
    server = start(FLAGS, "--served-model-name", name)
    assert server.metric("time_to_first_token_seconds_count", model_name=name) == 0
    assert server.complete("hi", stream=True).events[-1]["model"] == name
