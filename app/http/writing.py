"""Two ways to make fewer, and cheaper, writes to sockets than ASGI does."""

import asyncio

_SIZE_LINES = [b"%x\r\n" % size for size in range(1024)]


class Outbox(list[tuple[asyncio.Transport, bytes]]):
    """Parts of chunked responses that were started through ASGI.

    Every chunk of an engine step is rendered before any is written, which keeps the processor's caches warm for both.
    """

    def add_chunk(self, transport: asyncio.Transport, head: bytes, middle: bytes = b"", tail: bytes = b"") -> None:
        """The three parts must not all be empty."""
        size = len(head) + len(middle) + len(tail)
        size_line = _SIZE_LINES[size] if size < 1024 else b"%x\r\n" % size
        self.append((transport, b"".join((size_line, head, middle, tail, b"\r\n"))))

    def flush(self) -> None:
        chunks = self[:]  # a write can fill a socket, and so call back into a stream
        self.clear()
        for transport, data in chunks:
            try:  # noqa: SIM105  # `suppress` would cost as much as all the rest
                transport.write(data)
            except RuntimeError:  # uvloop has closed the socket, and is about to call `connection_lost`
                pass


outbox = Outbox()


class HeadJoiner:
    """Stands in for the transport of a response with a body, and sends its head in the same packet."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
        else:
            self._head = data

    def close(self) -> None:
        self._transport.close()
