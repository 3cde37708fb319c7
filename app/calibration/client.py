"""Times streamed completions. http.client costs little for each chunk, and follows no redirect with the API key."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson

from app.errors import UsageError

_MOST_BYTES = 1 << 20


class Timing(NamedTuple):
    """In nanoseconds, on the monotonic clock."""

    sent: int
    first_token: int
    last_token: int
    num_prompt_tokens: int
    num_output_tokens: int


class RefusedError(UsageError):
    pass


class Client:
    def __init__(self, url: str, api_key: str | None, time_limit_s: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise UsageError(f"not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.username:
            raise UsageError("expected a URL such as http://localhost:8000, without credentials; see --api-key")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise UsageError("--api-key has characters that a header cannot hold")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._deadline = time.monotonic() + time_limit_s

    def list_models(self) -> tuple[list[dict[str, Any]], int]:
        """The models, and the time of the round trip."""
        with self._request("GET", "/v1/models", None) as (sent, response):
            round_trip = time.monotonic_ns() - sent
            return [
                {**card, "id": str(card["id"])} for card in json.loads(response.read(_MOST_BYTES))["data"]
            ], round_trip

    def complete(self, fields: dict[str, Any]) -> Timing:
        body = orjson.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
        times, usage = [], None
        with self._request("POST", "/v1/completions", body) as (sent, response):
            while (line := response.readline(_MOST_BYTES)) and self._time_left():
                if line.startswith(b"data:") and b"{" in line:
                    now, event = time.monotonic_ns(), orjson.loads(line[5:])
                    if error := event.get("error"):
                        raise UsageError(f"{self.url} broke a reply off: {error!r:.300}")
                    times += [now] if event.get("choices") else []
                    usage = event.get("usage") or usage
            if not (times and usage):
                raise UsageError(f"{self.url} did not stream a completion that ends with its usage")
            return Timing(sent, times[0], times[-1], int(usage["prompt_tokens"]), int(usage["completion_tokens"]))

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None) -> Iterator[tuple[int, http.client.HTTPResponse]]:
        try:
            with closing(self._kind(self._host, self._port, timeout=self._time_left())) as connection:
                connection.connect()
                sent = time.monotonic_ns()
                connection.request(method, self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = response.read(300).decode(errors="replace")
                        raise RefusedError(f"{self.url}{path} answered {response.status}: {text!r}")
                    yield sent, response
        except TimeoutError:
            raise UsageError(
                f"{self.url} was not done within --time-limit; raise it, or lower --max-concurrency"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise UsageError(f"no answer from {self.url}{path}: {error!r:.300}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{self.url}{path} does not answer as OpenAI's API does: {error!r:.300}") from None
