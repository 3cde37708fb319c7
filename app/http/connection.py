"""The one place that reaches below ASGI.

Through ASGI, a stream needs a task that is woken for every token and another that waits for the client to leave.
That doubles the cost of a token. So this protocol puts itself in the scope, where a handler can write to its socket
and be called back.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.errors import RequestError

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Outbox(list[tuple[asyncio.Transport, bytes]]):
    """Parts of chunked responses that were started through ASGI.

    Every chunk of an engine step is rendered before any is written, which keeps the processor's caches warm for both.
    """

    def add_chunk(self, transport: asyncio.Transport, head: bytes, middle: bytes = b"", tail: bytes = b"") -> None:
        """The three parts must not all be empty."""
        if not self:
            asyncio.get_running_loop().call_soon(self.flush)
        size = len(head) + len(middle) + len(tail)
        size_line = _SIZE_LINES[size] if size < 1024 else b"%x\r\n" % size
        self.append((transport, b"".join((size_line, head, middle, tail, b"\r\n"))))

    def flush(self) -> None:
        for transport, data in self:
            try:  # noqa: SIM105  # `suppress` would cost as much as all the rest
                transport.write(data)
            except RuntimeError:  # uvloop has closed the socket, and is about to call `connection_lost`
                pass
        self.clear()


_SIZE_LINES = [b"%x\r\n" % size for size in range(1024)]
outbox = Outbox()


class Connection(HttpToolsProtocol):
    closed = False
    _declining_upgrade = False
    on_close: Callable[[], None] | None = None
    on_pressure: Callable[[bool], None] | None = None  # told when the socket's buffers fill, and when they have drained

    def __init__(self, on_http2: Callable[[asyncio.Transport, bytes], None] | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._on_http2 = on_http2

    async def wait_closed(self) -> None:
        if not self.closed:
            closed = asyncio.Event()
            self.on_close = closed.set
            await closed.wait()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)["connection"] = self

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._declining_upgrade = True
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._declining_upgrade:
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        """The parser drops the body of a request that offers an upgrade, as Java's client and `curl --http2` do. So
        such a request is parsed again without the offer.
        """
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            # To the parser, the end of HTTP/2's preface is an error. So telling the two apart costs HTTP/1 nothing.
            if self._on_http2 and self.cycle is None and self.parser.get_method() == b"PRI":
                self.connections.discard(self)
                self._on_http2(self.transport, _with_whole_preface(data))
            else:
                self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._declining_upgrade:
                lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser, self._declining_upgrade = httptools.HttpRequestParser(self), False
                self.data_received(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.on_pressure:
            self.on_pressure(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.on_pressure:
            self.on_pressure(False)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed = True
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


def _with_whole_preface(data: bytes) -> bytes:
    """Put back the part of HTTP/2's preface that came in earlier reads."""
    return next(_PREFACE[:at] for at in range(len(_PREFACE) + 1) if data.startswith(_PREFACE[at:])) + data
