"""Reads the rows of a trace file: JSON lines or one JSON array, plain or gzipped."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, ValidationError

_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1, fail_fast=True)]
# Decimal, because a float cannot hold an epoch time in milliseconds to the nanosecond.
_Milliseconds = Annotated[Decimal, Field(ge=0, lt=9 * 10**12)]
_Length = Annotated[int, Field(ge=0, lt=2**31)]
_BETWEEN_ITEMS = re.compile(r"\s*[\[,]?\s*")


class TraceError(Exception):
    pass


class Row(BaseModel, coerce_numbers_to_str=True):
    """A request by its token ids, or in Mooncake's form, by its lengths and the hashes of its blocks."""

    id: str | None = None
    timestamp: _Milliseconds | None = Field(default=None, validation_alias=AliasChoices("timestamp", "created_time"))
    prompt_token_ids: _TokenIds | None = None
    output_token_ids: _TokenIds | None = None
    hash_ids: Annotated[list[int], Field(min_length=1, fail_fast=True)] | None = None
    input_length: _Length | None = Field(default=None, validation_alias=AliasChoices("input_length", "input_tokens"))
    output_length: _Length | None = Field(default=None, validation_alias=AliasChoices("output_length", "output_tokens"))
    session_id: str | None = None
    delay: _Milliseconds | None = Field(default=None, validation_alias=AliasChoices("delay", "delay_ms"))
    priority: int | None = None
    lora: str | None = None
    cache_salt: str | None = None
    cancel_at: _Milliseconds | None = None


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each with the number of the line on which it starts."""
    try:
        for number, text in _json_texts(path):
            try:
                yield number, Row.model_validate_json(text)
            except ValidationError as error:
                first = error.errors()[0]
                parts = [f"{path}:{number}", ".".join(map(str, first["loc"])), first["msg"].replace("line 1 ", "")]
                if first["type"] == "less_than" and isinstance(first["ctx"]["lt"], Decimal):
                    parts.append("times are in milliseconds")
                raise TraceError(": ".join(filter(None, parts))) from None
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _json_texts(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        lines = ((number, _decode(line, path, number)) for number, line in enumerate(source, 1))
        number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
        if first.lstrip().startswith("["):
            yield from _array_items("".join([first, *(line for _, line in lines)]), number, path)
        else:
            yield from ((number, line) for number, line in chain([(number, first)], lines) if line.strip())


def _decode(line: bytes, path: Path, number: int) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeError:
        raise TraceError(f"{path}:{number}: not UTF-8 text") from None


def _array_items(text: str, number: int, path: Path) -> Iterator[tuple[int, str]]:
    decoder, start, end = json.JSONDecoder(), 0, 0
    while gap := _BETWEEN_ITEMS.match(text, end):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        if end and "," not in gap[0] and start < len(text):
            raise TraceError(f"{path}:{number}: Invalid JSON: expected a comma")
        try:
            _, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise TraceError(f"{path}:{number}: Invalid JSON: {getattr(error, 'msg', error)}") from None
        yield number, text[start:end]
