"""Each limit on a body, at its default: the largest request that passes, and the smallest that does not."""

import json

import pytest

from tests.servers import HUB_MODEL

FLAGS = "serve m --force-dummy-tokenizer --max-model-len 1100000"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ONE = {"prompt": "a", "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def padded(size):
    return json.dumps(ONE | {"user": "@"}).replace("@", "a" * (size - len(json.dumps(ONE | {"user": ""})))).encode()


def with_extra(text):
    return b'{"prompt":"a","max_tokens":1,"extra":%b}' % text


def chat(*messages):
    return {"messages": [{"role": "user", "content": content} for content in messages], "max_tokens": 1}


# The limit, the route, a body of a given size, and the status past the limit.
LIMITS = {
    "body": (64 << 20, COMPLETIONS, padded, 413),
    "nesting": (200, COMPLETIONS, lambda n: with_extra(b"[" * n + b"]" * n), 400),
    "values": (2**22, COMPLETIONS, lambda n: with_extra(b"[%b0]" % (b"0," * (n - 42))), 413),
    "characters": (8 * 1_100_000, "/tokenize", lambda n: {"prompt": "," * n}, 400),
    "script": (2**20, COMPLETIONS, lambda n: ONE | {"vllm_xargs": {"reply": "," * n}}, 400),
    "prompts": (1024, COMPLETIONS, lambda n: ONE | {"prompt": ["a"] * n}, 400),
    "choices": (16_384, COMPLETIONS, lambda n: ONE | {"n": n}, 400),
    "copied prompt tokens": (2**24 // 64, COMPLETIONS, lambda n: ONE | {"prompt": [5] * n, "n": 64}, 400),
    "stop strings": (4, COMPLETIONS, lambda n: ONE | {"stop": ["zz"] * n}, 400),
    "stop length": (4096, COMPLETIONS, lambda n: ONE | {"stop": "z" * n}, 400),
    "stop ids": (128, COMPLETIONS, lambda n: ONE | {"stop_token_ids": list(range(n))}, 400),
    "logprobs": (2**16, COMPLETIONS, lambda n: ONE | {"max_tokens": n, "logprobs": 16, "ignore_eos": True}, 400),
    "prompt logprobs": (2**16, COMPLETIONS, lambda n: ONE | {"prompt": [5] * n, "prompt_logprobs": 16}, 400),
    "embeddings": (2**22, "/v1/embeddings", lambda n: {"input": "a", "dimensions": n}, 400),
    "media": (1000, CHAT, lambda n: chat([IMAGE] * n), 400),
    "prompt as ids": (1_099_999, COMPLETIONS, lambda n: ONE | {"prompt": list(range(n))}, 400),
    "prompt as text": (1_099_999, COMPLETIONS, lambda n: ONE | {"prompt": " ".join(map(str, range(n)))}, 400),
    "max_tokens": (1_100_000, COMPLETIONS, lambda n: ONE | {"max_tokens": n, "ignore_eos": True}, 400),
}


@pytest.mark.parametrize("name", LIMITS)
def test_just_below_and_just_past(name, start_guarded):
    limit, path, body, status = LIMITS[name]
    largest, too_large = (b if isinstance(b, bytes) else json.dumps(b).encode() for b in map(body, (limit, limit + 1)))
    server = start_guarded(FLAGS)
    assert (reply := server.post(path, largest)).status == 200, reply.text
    assert (reply := server.post(path, too_large)).status == status, reply.text[:200]


BULK = 60 << 20
HEAVY = {
    "token ids": (COMPLETIONS, lambda: b'{"prompt":[%b1]}' % (b"1," * (BULK // 2))),
    "empty lists": (COMPLETIONS, lambda: b'{"prompt":[%b[]]}' % (b"[]," * 460_000)),
    "keys": (COMPLETIONS, lambda: json.dumps(ONE | {"logit_bias": dict.fromkeys(range(460_000), 1)}).encode()),
    "messages": (CHAT, lambda: json.dumps(chat(*["a"] * 160_000)).encode()),
    "broken messages": (CHAT, lambda: b'{"messages":[%b1]}' % (b"1," * 4_000_000)),
    "words": (CHAT, lambda: json.dumps(chat("ab, " * (BULK // 4))).encode()),
    "one word": (COMPLETIONS, lambda: json.dumps(ONE | {"prompt": "a" * BULK}).encode()),
    "signs": (COMPLETIONS, lambda: json.dumps(ONE | {"prompt": "," * BULK}).encode()),
    "tokenize": ("/tokenize", lambda: json.dumps({"prompt": "a1" * 2**22}).encode()),
    "render": ("/v1/completions/render", lambda: json.dumps({"prompt": ["ab," * 2730] * 1024}).encode()),
    "embed": ("/v1/embeddings", lambda: json.dumps({"input": "ab " * (BULK // 3)}).encode()),
    "detokenize": ("/detokenize", lambda: b'{"tokens":[%b1]}' % (b"1," * 4_000_000)),
}


@pytest.mark.parametrize("model", ["m --force-dummy-tokenizer", HUB_MODEL])
@pytest.mark.parametrize("name", HEAVY)
def test_the_heaviest_bodies_leave_the_server_responsive(name, model, start_guarded, hub_model):
    path, make_body = HEAVY[name]
    body = make_body()
    assert start_guarded(f"serve {model}").post(path, body).status in (200, 400, 413)
