"""Conversations, and the built-in way to lay one out as a prompt."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenization.base import PromptError

Message = dict[str, Any]  # in the shape of the OpenAI chat API

_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


class ChatFormat(Protocol):
    def render(self, chat: Chat) -> str: ...


def content_parts(message: Message) -> list[str]:
    """A message's content as a list of texts, however it was spelled."""
    content = message.get("content")
    if not content and message.get("refusal"):
        content = message["refusal"]
    if content is None or isinstance(content, str):
        return [] if content is None else [content]
    return [text for part in content if (text := _parse_part(part)) is not None]


def text_of(message: Message) -> str:
    return "\n".join(content_parts(message))


def _parse_part(part: str | dict[str, Any]) -> str | None:
    if isinstance(part, str):
        return part
    kind = part.get("type")
    if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
        raise PromptError(f"Unsupported chat content part type: {str(kind)[:100]!r}.")
    text = part.get(_TEXT_FIELDS[kind])
    if text is not None and not isinstance(text, str):
        raise PromptError(f"The {_TEXT_FIELDS[kind]!r} of a content part must be a string.")
    return text


class PlainChatFormat:
    """llm-d-inference-sim's layout, which has no tools and no generation prompt."""

    def render(self, chat: Chat) -> str:
        return "".join(map(self._render_message, chat.messages))

    def _render_message(self, message: Message) -> str:
        role = f"{message['role']}({message['tool_call_id']})" if message.get("tool_call_id") else message["role"]
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = "".join(f"[{function['name']}({function.get('arguments') or ''})]" for function in functions)
        return f"### {role}: {text_of(message)}{calls}\n"


class MissingChatFormat:
    def render(self, chat: Chat) -> str:
        raise PromptError("This tokenizer has no chat template. Start the server with --chat-template.")
