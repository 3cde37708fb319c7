"""The least that uvicorn can spend: no tokenizer, scheduler, cache or metrics. A yardstick, not a design.

floor.py --port P [--inter-token-latency 20ms]     other flags are ignored
"""

import argparse
import asyncio
import json

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--inter-token-latency", default="0ms")
args, _ = parser.parse_known_args()
GAP = float(args.inter_token_latency.removesuffix("ms")) / 1000
BODY = (
    b'{"id":"cmpl-8c62e80946365cb7","object":"text_completion","created":1798166276,"model":"m",'
    b'"choices":[{"index":0,"text":" fox","logprobs":null,"finish_reason":null}]}'
)
CHUNK = b"%x\r\ndata: %b\n\n\r\n" % (len(BODY) + 8, BODY)
streams: dict[asyncio.Future, list] = {}


class Protocol(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["transport"] = self.transport


def tick(due: float) -> None:
    for done, stream in list(streams.items()):
        stream[0].write(CHUNK)
        stream[1] -= 1
        if not stream[1]:
            del streams[done]
            done.set_result(None)
    asyncio.get_running_loop().call_at(due + GAP, tick, due + GAP)


async def app(scope, receive, send) -> None:
    if scope["type"] == "lifespan":
        if GAP:
            tick(asyncio.get_running_loop().time())
        return
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    request = json.loads(body or "{}")
    if not request.get("stream"):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(BODY))]})
        await send({"type": "http.response.body", "body": BODY})
        return
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    await send({"type": "http.response.body", "body": b":\n\n", "more_body": True})
    done = asyncio.get_running_loop().create_future()
    streams[done] = [scope["transport"], request["max_tokens"]]
    await done
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


uvicorn.run(
    app, host="127.0.0.1", port=args.port, http=Protocol, log_level="critical", access_log=False, proxy_headers=False
)
