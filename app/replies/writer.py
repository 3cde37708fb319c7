"""Chooses what to answer: the request's own script, its prompt, or prose."""

from random import Random
from typing import Literal

import xxhash

from app.errors import RequestError
from app.generation.params import SamplingParams
from app.generation.request import GenerationRequest, Prompt
from app.replies.plan import ReplyPlan
from app.replies.prose import Prose, limited_length
from app.replies.script import NOTHING, Passage, Script
from tokenization.loader import LoadedModel


class ReplyWriter:
    def __init__(self, model: LoadedModel, mode: Literal["random", "echo"], rng: Random) -> None:
        self.tokenizer = model.tokenizer
        self.prose = Prose(model.tokenizer)
        self._extra_eos_ids = model.extra_eos_token_ids
        self._mode = mode
        self._rng = rng
        eos = [model.tokenizer.eos_token_id]
        self._silent_eos = Passage(eos, [""])
        self._spelled_eos = Passage(eos, [model.tokenizer.decode(eos)])

    def write(self, request: GenerationRequest, prompt: Prompt, max_tokens: int) -> list[ReplyPlan]:
        """The `n` replies to one prompt."""
        params, n = request.params, request.params.n or 1
        if params.vllm_xargs and (text := params.vllm_xargs.get("reply")) is not None:
            return self._scripted(text, params, max_tokens)
        if self._mode == "echo":
            text = ",".join(map(str, prompt.token_ids)) if prompt.echo_text is None else prompt.echo_text
            passage = Passage(*self.tokenizer.split(text, skip_special_tokens=False))
            script = Script(NOTHING, passage if passage.token_ids else self._silent_eos)
            return [self._plan(script, len(passage.token_ids), params, max_tokens) for _ in range(n)]
        return [self._random(request, self._rng_for(params, prompt, index), max_tokens) for index in range(n)]

    def _scripted(self, text: object, params: SamplingParams, max_tokens: int) -> list[ReplyPlan]:
        """A script is said as written, so `min_tokens` cannot put off its end. Under `ignore_eos` it repeats."""
        if not isinstance(text, str):
            raise RequestError("vllm_xargs.reply must be a string.", "vllm_xargs")
        eos = self._eos(params)
        token_ids, pieces = self.tokenizer.split(text, params.skip_special_tokens is not False)
        script = Script(NOTHING, Passage(token_ids + eos.token_ids, pieces + eos.pieces))
        stop_ids, eos_at = frozenset(params.stop_token_ids or ()), None
        if not params.ignore_eos:
            stop_ids, eos_at = stop_ids | self._extra_eos_ids, script.loop.token_ids.index(eos.token_ids[0])
        return [ReplyPlan(script, params, max_tokens, eos, eos_at, stop_ids, 0) for _ in range(params.n or 1)]

    def _random(self, request: GenerationRequest, rng: Random, max_tokens: int) -> ReplyPlan:
        script = self.prose.script(rng)
        if request.params.ignore_eos:
            length = max_tokens
        elif request.max_tokens is None:
            length = self.prose.free_length(script, rng)
        else:
            length = limited_length(max_tokens, rng)
        return self._plan(script, length, request.params, max_tokens)

    def _plan(self, script: Script, length: int, params: SamplingParams, max_tokens: int) -> ReplyPlan:
        min_tokens = params.min_tokens or 0
        eos_at = None if params.ignore_eos else max(length, min_tokens)
        stop_ids = frozenset(params.stop_token_ids or ())
        return ReplyPlan(script, params, max_tokens, self._eos(params), eos_at, stop_ids, min_tokens)

    def _eos(self, params: SamplingParams) -> Passage:
        return self._spelled_eos if params.skip_special_tokens is False else self._silent_eos

    def _rng_for(self, params: SamplingParams, prompt: Prompt, index: int) -> Random:
        """As with a real model, a seeded or greedy reply depends on the request alone."""
        if params.is_greedy:
            return Random(xxhash.xxh64_intdigest(prompt.token_ids.tobytes()))
        if params.seed is None or params.seed == -1:
            return self._rng
        return Random(xxhash.xxh64_intdigest(prompt.token_ids.tobytes(), seed=(params.seed + index) % 2**64))
