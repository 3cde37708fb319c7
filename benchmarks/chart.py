"""Draws ratios as bars on a logarithmic axis."""

from html import escape
from math import log10

_WIDTH, _LABELS, _ROW, _TOP = 820, 210, 19, 50
_DECADES = (-3, 1)


def draw(ratios: dict[str, float], peer: str) -> str:
    def x(ratio: float) -> float:
        low, high = _DECADES
        return _LABELS + 50 + (min(max(log10(ratio), low), high) - low) / (high - low) * (_WIDTH - _LABELS - 100)

    bottom = _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 10}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-size="14">inference-sim as a multiple of {escape(peer)}. Less is better.</text>',
    ]
    for exponent in range(_DECADES[0], _DECADES[1] + 1):
        at = f"{x(10**exponent):.0f}"
        parts.append(f'<path d="M{at} {_TOP - 4}V{bottom}" stroke="{"#ddd" if exponent else "#333"}"/>')
        parts.append(f'<text x="{at}" y="{_TOP - 8}" text-anchor="middle" fill="#555">{10**exponent:g}</text>')
    for row, (figure, ratio) in enumerate(ratios.items()):
        name = "core per stream paced within 5%" if figure.startswith("most") else figure.rpartition(",")[0]
        y, wins = _TOP + row * _ROW, ratio < 1
        left, right = sorted((x(1), x(ratio)))
        parts += [
            f'<text x="{_LABELS}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left:.0f}" y="{y + 2}" width="{right - left:.0f}" height="13" '
            f'fill="{"#2b6cb0" if wins else "#dd6b20"}"/>',
            f'<text x="{left - 4 if wins else right + 4:.0f}" y="{y + 13}" '
            f'text-anchor="{"end" if wins else "start"}">{ratio:.2g}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
