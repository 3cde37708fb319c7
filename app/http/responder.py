"""What an API must provide to answer a generation request."""

from abc import ABC, abstractmethod
from typing import Any

import orjson

from app.generation.request import Choice, Generation

TEXT_MARK = "\0text\0"
DONE = b"data: [DONE]\n\n"


class Responder(ABC):
    def __init__(self, generation: Generation, *, stream: bool) -> None:
        self.generation = generation
        self.stream = stream

    @abstractmethod
    def body(self) -> Any:
        """The whole reply, once every choice has finished."""

    @abstractmethod
    def events(self, choice: Choice, start: int, stop: int, *, last: bool) -> bytes:
        """The server-sent events for output tokens `start` to `stop` of a choice.

        If further tokens differ only in their text, this sets `choice.chunk_template` and is not asked about them.
        """

    @abstractmethod
    def closing_events(self) -> bytes:
        """What ends the stream, once every choice has finished."""


def data_event(content: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def as_template(event: bytes) -> bytes:
    """Make a `chunk_template` of an event whose last string is `TEXT_MARK`."""
    head, _, tail = event.replace(b"%", b"%%").rpartition(orjson.dumps(TEXT_MARK))
    return head + b"%b" + tail
