import pytest

from tests.servers import free_port


@pytest.fixture
def pods(start):
    return [start("serve m --force-dummy-tokenizer --mode echo") for _ in range(2)]


@pytest.fixture
def start_router(start_peer, pods):
    def start(policy):
        port = free_port()
        flags = f"--policy {policy} --host 127.0.0.1 --port {port} --prometheus-port {free_port()} --worker-urls"
        return start_peer("vllm-router", *flags.split(), *(pod.url for pod in pods), port=port, ready="/health")

    return start


def served(pods):
    return [pod.metric("e2e_request_latency_seconds_count") for pod in pods]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_round_robin_reaches_both_pods(start_router, pods, stream):
    text = "Say this back to me."
    with start_router("round_robin").openai() as client:
        for _ in pods:
            reply = client.completions.create(model="m", prompt=text, stream=stream)
            assert "".join(part.choices[0].text for part in (reply if stream else [reply])) == text
        assert served(pods) == [1, 1]

        for _ in pods:
            reply = client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": text}], stream=stream
            )
            parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
            assert "".join(part.content or "" for part in parts) == text
        assert served(pods) == [2, 2]


def test_cache_aware_routing_keeps_a_prefix_on_one_pod(start_router, pods):
    router = start_router("cache_aware")
    replies = [router.complete("word " * 64 + f"question {n}", model="m", max_tokens=1) for n in range(6)]

    assert sorted(served(pods)) == [0, 6]
    assert [reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0] + 5 * [64]
