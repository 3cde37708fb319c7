"""The one place that reaches below ASGI.

Through ASGI, a stream needs a task that is woken for every token and another that waits for the client to leave.
That doubles the cost of a token. So this protocol puts itself in the scope, where a handler can write to its socket
and be called back.
"""

from collections.abc import Callable
from typing import Any, cast

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.errors import RequestError


class Connection(HttpToolsProtocol):
    paused = False  # the client is behind, and the socket's buffers are full
    closed = False
    on_close: Callable[[], None] | None = None
    on_resume: Callable[[], None] | None = None

    def write_chunk(self, data: bytes) -> None:
        """Continue a chunked response that was started through ASGI. `data` must not be empty."""
        try:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except RuntimeError:  # uvloop has closed the socket, and is about to call `connection_lost`
            self.paused = True

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)["connection"] = self

    def pause_writing(self) -> None:
        super().pause_writing()
        self.paused = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.paused = False
        if self.on_resume:
            self.loop.call_soon(self.on_resume)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed = self.paused = True
        if self.on_close:
            self.on_close()

    def shutdown(self) -> None:
        """A request that is still being sent is not running, so it does not get to delay the exit."""
        if self.cycle is not None and self.cycle.more_body and not self.pipeline:
            self.transport.close()
        else:
            super().shutdown()

    def send_400_response(self, msg: str) -> None:
        body = orjson.dumps(RequestError.of_status(400, msg).body())
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()
