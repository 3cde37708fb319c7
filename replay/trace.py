"""Reads a trace: one JSON object per line, each a request."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from engine.duration import MILLISECOND

_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1, fail_fast=True)]
# Decimal, because a float cannot hold an epoch time in milliseconds to the nanosecond.
_Milliseconds = Annotated[Decimal, Field(ge=0, lt=9 * 10**12)]


class TraceError(Exception):
    pass


class _Row(BaseModel, coerce_numbers_to_str=True):
    id: str | None = None
    timestamp: _Milliseconds
    prompt_token_ids: _TokenIds
    output_token_ids: _TokenIds
    priority: int | None = None
    lora: str | None = None
    cache_salt: str | None = None
    cancel_at: _Milliseconds | None = None


@dataclass(frozen=True, slots=True)
class TraceRequest:
    id: str
    arrival_time: int
    prompt_token_ids: array[int]
    output_token_ids: array[int]
    priority: int
    lora: str | None
    cache_salt: str | None
    cancel_time: int | None


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests in order of arrival. A row without an id is named after its line."""
    requests: dict[str, TraceRequest] = {}
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    request = _parse(line, f"{path}:{number}", default_id=str(number))
                    if requests.setdefault(request.id, request) is not request:
                        raise TraceError(f"{path}:{number}: the id {request.id!r} is used twice")
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise TraceError(f"{path} is not UTF-8 text") from None
    if not requests:
        raise TraceError(f"{path} holds no requests")
    return sorted(requests.values(), key=lambda request: request.arrival_time)


def _parse(line: str, place: str, default_id: str) -> TraceRequest:
    try:
        row = _Row.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        raise TraceError(": ".join(filter(None, [place, ".".join(map(str, first["loc"])), first["msg"]]))) from None
    return TraceRequest(
        default_id if row.id is None else row.id,
        round(row.timestamp * MILLISECOND),
        array("I", row.prompt_token_ids),
        array("I", row.output_token_ids),
        row.priority or 0,
        row.lora or None,
        row.cache_salt or None,
        None if row.cancel_at is None else round(max(row.cancel_at, row.timestamp) * MILLISECOND),
    )
