"""/v1/chat/completions."""

from typing import Any

from app.errors import RequestError
from app.generation.request import Choice, Generation, GenerationRequest
from app.http.delivery import generate, request_id, request_priority
from app.http.openai.common import OpenAIRequest, OpenAIResponder
from app.http.openai.conversation import ChatInput
from app.http.responder import TEXT_MARK, data_event, set_chunk_frame
from app.http.routing import Call, Response, Routes
from app.replies.logprobs import Candidate, Logprobs
from app.simulator import Simulator

routes = Routes()


class ChatCompletionRequest(OpenAIRequest, ChatInput, defer_build=False):  # so that the first request is on time
    max_completion_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = 0
    tool_choice: str | dict[str, Any] | None = None
    return_prompt_text: bool | None = None

    def verify_logprobs(self) -> None:
        if self.top_logprobs and (self.top_logprobs < -1 or not self.logprobs):
            raise RequestError("top_logprobs must be at least 0, or -1, and needs logprobs to be true.", "top_logprobs")

    def verify_tool_choice(self) -> None:
        choice = self.tool_choice
        if choice in (None, "none", "auto"):
            return
        if not self.tools:
            raise RequestError("When using `tool_choice`, `tools` must be set.", "tool_choice")
        if choice == "required":
            return
        if not isinstance(choice, dict):
            raise RequestError('tool_choice must be "none", "auto", "required" or a named function.', "tool_choice")
        if not isinstance(function := choice.get("function"), dict):
            raise RequestError('tool_choice must hold {"function": {"name": ...}}.', "tool_choice.function")
        if not isinstance(name := function.get("name"), str) or not name:
            raise RequestError("tool_choice must name a function.", "tool_choice.function.name")
        if all(tool.function.name != name for tool in self.tools):
            raise RequestError(f"The tool `{name[:200]}` in `tool_choice` is not among the `tools`.", "tool_choice")


@routes.post("/v1/chat/completions", ChatCompletionRequest)
async def create_chat_completion(call: Call, body: ChatCompletionRequest) -> Response | None:
    """Answer a conversation."""
    return await generate(call, _prepare, body, body.n or 1)


def _prepare(call: Call, body: ChatCompletionRequest) -> "ChatResponder":
    simulator = call.simulator
    body.verify_streaming()
    body.verify_logprobs()
    body.verify_tool_choice()
    model = simulator.models.resolve(body.model)
    hide_tools = body.tool_choice == "none" and simulator.settings.api.exclude_tools_when_tool_choice_none
    limit_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    top_logprobs = body.top_logprobs or 0
    request = GenerationRequest(
        f"chatcmpl-{request_id(call, body.request_id)}",
        "chat",
        call.arrival_time,
        model,
        [body.to_prompt(simulator, body, with_tools=not hide_tools)],
        body,
        getattr(body, limit_param),
        limit_param,
        request_priority(call, body),
        num_logprobs=top_logprobs if body.logprobs else None,
        num_prompt_logprobs=top_logprobs if body.echo and body.prompt_logprobs is None else body.prompt_logprobs,
    )
    return ChatResponder(simulator, body, simulator.generations.create(request))


class ChatResponder(OpenAIResponder):
    chunk_object = "chat.completion.chunk"

    def __init__(self, simulator: Simulator, request: ChatCompletionRequest, generation: Generation) -> None:
        super().__init__(simulator, request, generation)
        self._prompt = generation.request.prompts[0]
        last_role = request.messages[-1]["role"]
        self._role = last_role if request.add_generation_prompt is False else self._api.response_role
        self._echoed = (self._prompt.echo_text or "") if request.echo and last_role == self._role else ""
        self._return_prompt_text = request.return_prompt_text
        self._opened = False

    def body(self) -> dict[str, Any]:
        entries = []
        for choice in self.generation.choices:
            message = {"role": self._role, "content": self._echoed + choice.text(), "refusal": None}
            message.update(audio=None, function_call=None, reasoning=None)
            entries.append(self._entry(choice, "message", message, 0, choice.num_output_tokens, last=True))
        body = self._whole("chat.completion", entries)
        return body | {"prompt_logprobs": self._prompt_logprobs(self._prompt)} | self._prompt_fields()

    def events(self, choice: Choice, start: int, stop: int, *, last: bool) -> bytes:
        opening = b"" if self._opened else self._opening_events()
        delta = {"content": choice.text(start, stop)}
        chunk = self._chunk(self._entry(choice, "delta", delta, start, stop, last=last), self._prompt, stop)
        event = data_event(chunk)
        if not last and self._chunks_differ_only_in_text:
            delta["content"] = TEXT_MARK
            set_chunk_frame(choice, data_event(chunk))
        return opening + event

    def _opening_events(self) -> bytes:
        """Every choice's role comes with the first token of any, so that it does not pass for an early first token."""
        self._opened = True
        choices = self.generation.choices
        chunks = [self._bare_chunk(choice, role=self._role, content="") | self._prompt_fields() for choice in choices]
        if self._continuous_usage and self._api.enable_prompt_tokens_details:
            for chunk in chunks:
                chunk["usage"]["prompt_tokens_details"] = self._cache_details()
        if self._echoed:
            chunks += [self._bare_chunk(choice, content=self._echoed) for choice in choices]
        return b"".join(map(data_event, chunks))

    def _bare_chunk(self, choice: Choice, **delta: Any) -> dict[str, Any]:
        entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(entry, self._prompt, 0)

    def _entry(
        self, choice: Choice, key: str, message: dict[str, Any], start: int, stop: int, *, last: bool
    ) -> dict[str, Any]:
        logprobs = self._logprobs
        entry = {
            "index": choice.index,
            key: message,
            "logprobs": logprobs and {"content": format_logprobs(logprobs, choice, start, stop)},
            "finish_reason": choice.finish_reason if last else None,
            "token_ids": choice.output_token_ids(start, stop) if self._return_token_ids else None,
        }
        if last:
            entry["stop_reason"] = choice.stop_reason
        return entry

    def _prompt_fields(self) -> dict[str, Any]:
        return {
            "prompt_token_ids": self._prompt.token_ids.tolist() if self._return_token_ids else None,
            "prompt_text": self._prompt.text if self._return_prompt_text else None,
        }

    def _cache_details(self) -> dict[str, Any]:
        choice = self.generation.least_cached()
        return {
            "cached_tokens": choice.num_cached_tokens,
            "created_cache_tokens": choice.num_cache_creation_tokens,
            "multimodal_tokens": None,
        }


def format_logprobs(logprobs: Logprobs, choice: Choice, start: int, stop: int) -> list[dict[str, Any]]:
    def describe(token: Candidate) -> dict[str, Any]:
        return {"token": logprobs.label(token), "logprob": token.logprob, "bytes": list(token.text.encode())}

    return [
        describe(ranked[0]) | {"top_logprobs": [describe(token) for token in ranked[: logprobs.count]]}
        for ranked in logprobs.of_output(choice, start, stop)
    ]
