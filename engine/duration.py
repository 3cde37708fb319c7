"""Time is integer nanoseconds inside, and Go's duration syntax outside."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

MICROSECOND = 1_000
MILLISECOND = 1_000 * MICROSECOND
SECOND = 1_000 * MILLISECOND

_UNITS = {"h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND, "ms": MILLISECOND, "us": MICROSECOND, "ns": 1}
_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_TERM = re.compile(rf"({_NUMBER})(ns|us|ms|s|m|h)")
_BARE_NUMBER = re.compile(rf"{_NUMBER}(?:[eE][+-]?\d{{1,2}})?")
_LONGEST = 2**63 - 1


def parse_duration(value: object) -> int:
    """Nanoseconds in `1m30s` or `0.1us`. A bare number is milliseconds, as llm-d's Helm chart writes them."""
    text = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", str(value)).replace(" ", "").removeprefix("+")
    if text.startswith("-"):
        raise ValueError("a duration cannot be negative")
    if _BARE_NUMBER.fullmatch(text):
        nanoseconds = round(Decimal(text) * MILLISECOND)
    elif text and not _TERM.sub("", text):
        nanoseconds = round(sum(Decimal(number) * _UNITS[unit] for number, unit in _TERM.findall(text)))
    else:
        raise ValueError("expected a duration such as 250ms, 1.5s or 2m")
    if nanoseconds > _LONGEST:
        raise ValueError("a duration cannot exceed 292 years")
    return nanoseconds


def format_duration(nanoseconds: int) -> str:
    unit = next((unit for unit in ("s", "ms", "us", "ns") if nanoseconds >= _UNITS[unit]), "s")
    return f"{Decimal(nanoseconds) / _UNITS[unit]:f}{unit}"


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
