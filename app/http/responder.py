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

        If further tokens differ only in their text, this calls `set_chunk_frame` and is not asked about them.
        """

    @abstractmethod
    def closing_events(self) -> bytes:
        """What ends the stream, once every choice has finished."""


def data_event(content: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def set_chunk_frame(choice: Choice, event: bytes) -> None:
    """Have the choice's further tokens sent as this event, whose last string is `TEXT_MARK`."""
    choice.chunk_head, _, choice.chunk_tail = event.rpartition(orjson.dumps(TEXT_MARK))
