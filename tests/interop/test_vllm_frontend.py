"""vLLM's Rust frontend, from the official wheel, in front of the engine core."""

from contextlib import closing

import pytest

from tests.servers import HUB_MODEL, free_port, running_engine_core, wait_until
from tokenization.loader import load_model_config
from tokenization.settings import TokenizerSettings

QUESTION = "Why does a router send a request to the pod that holds its prefix? " * 4


@pytest.fixture(params=[1, 2], ids=["one engine", "two engines"])
def num_engines(request):
    return request.param


@pytest.fixture
def core_flags():
    return ""


@pytest.fixture
def frontend(num_engines, core_flags, hub_model, resources, start_peer, monkeypatch):
    folder = load_model_config(HUB_MODEL, TokenizerSettings()).paths["config.json"].parent
    port, handshake_port = free_port(), free_port()
    flags = f"{folder} --engine-count {num_engines} --step-overhead 2ms {core_flags}"
    resources.enter_context(running_engine_core(f"tcp://127.0.0.1:{handshake_port}", flags))
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    arguments = (
        f"serve {folder} --served-model-name m --host 127.0.0.1 --port {port} --enable-prompt-tokens-details"
        f" --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {handshake_port}"
        f" --data-parallel-size {num_engines} --data-parallel-size-local 0"
    )
    return start_peer("vllm-rs", *arguments.split(), port=port, ready="/health")


def total(frontend, name):
    return sum(sample.value for sample in frontend.samples(f"vllm:{name}"))


def cached_tokens(frontend):
    usage = frontend.chat(QUESTION, {"X-data-parallel-rank": "0"}, model="m", max_tokens=1).json["usage"]
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def test_chat_streamed_and_with_logprobs(frontend):
    request = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "seed": 1}
    with frontend.openai() as client:
        whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=3)
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    [choice] = whole.choices
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert (choice.finish_reason, chunks[-1].finish_reason) == ("stop", "stop")
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * whole.usage.completion_tokens
    scored = frontend.complete([5, 6, 7], model="m", max_tokens=1, prompt_logprobs=2).json["choices"][0]
    assert [len(entry or ()) for entry in scored["prompt_logprobs"]] == [0, 2, 2]
    chosen = frontend.chat("x", model="m", max_tokens=2, min_tokens=2, logprobs=True, logprob_token_ids=[50, 60])
    assert len(chosen.json["choices"][0]["logprobs"]["content"]) == 2


def test_a_hit_shows_in_the_frontends_metrics_until_a_reset(frontend):
    assert cached_tokens(frontend) == 0
    hit = cached_tokens(frontend)
    assert hit >= 64
    wait_until(lambda: total(frontend, "prefix_cache_hits_total") == hit)
    assert frontend.post("/reset_prefix_cache").status == 200
    assert cached_tokens(frontend) == 0


def test_every_engine_works_and_a_disconnect_aborts(frontend, num_engines):
    body = {"model": "m", "prompt": "x", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with (
        closing(frontend.send("POST", "/v1/completions", body)),
        closing(frontend.send("POST", "/v1/completions", body)),
    ):
        wait_until(lambda: total(frontend, "num_requests_running") == 2)
        assert [sample.value for sample in frontend.samples("vllm:num_requests_running")] == [
            2 / num_engines
        ] * num_engines
    wait_until(lambda: total(frontend, "num_requests_running") == total(frontend, "kv_cache_usage_perc") == 0)
    assert total(frontend, "generation_tokens_total") < 8000


def test_sleep_discards_the_cache_and_a_pause_refuses(frontend):
    cached_tokens(frontend)
    assert frontend.post("/sleep?level=1").status == 200
    assert frontend.get("/is_sleeping").json == {"is_sleeping": True}
    assert frontend.post("/wake_up").status == 200
    assert cached_tokens(frontend) == 0
    assert frontend.post("/pause").status == 200
    assert frontend.chat("x", model="m").status == 503
    assert frontend.post("/resume").status == 200
    assert frontend.chat("x", model="m").status == 200


@pytest.mark.parametrize("num_engines", [1])
@pytest.mark.parametrize(
    "core_flags", ["--num-speculative-tokens 2 --speculative-accept-rates 1 0 --num-host-blocks 99 --kv-cache-size 8"]
)
def test_drafts_and_host_hits_show_in_the_frontends_metrics(frontend):
    for first in (100, 200, 100):
        reply = frontend.complete(list(range(first, first + 100)), model="m", max_tokens=7, ignore_eos=True).json
        assert reply["usage"]["completion_tokens"] == 7
    wait_until(lambda: total(frontend, "spec_decode_num_accepted_tokens_total") == 9)
    assert total(frontend, "external_prefix_cache_hits_total") >= 64
