"""Points as exact numbers. Whether a piece exists turns on ties, which rounding would make or break."""

import decimal
import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from tropbench.errors import InputError, require

Point = tuple[Fraction, ...]
Coordinates = Iterable[Any]
"""Integers, floats, fractions or decimals, in a sequence, an array or a tensor."""

MAX_CHARACTERS = 100
_NUMBER = re.compile(r"[+-]?(?:\d+/0*[1-9]\d*|(?:\d+\.?\d*|\.\d+)(?:e[+-]?(?P<exponent>\d+))?)", re.I | re.A)
_SHORT_DECIMALS = decimal.Context(prec=MAX_CHARACTERS, traps=[decimal.Inexact])


def parse_point(text: str, name: str = "point") -> Point:
    """Read coordinates such as `1,-0.1,2/3`, with or without brackets around them."""
    text = text.strip()
    inside = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    return tuple(_parse_number(word.strip(), name) for word in inside.split(","))


def _parse_number(word: str, name: str) -> Fraction:
    require(len(word) <= MAX_CHARACTERS, f"{name} has a coordinate of more than {MAX_CHARACTERS} characters")
    match = _NUMBER.fullmatch(word)
    if match is None:
        raise InputError(f"{name} needs finite numbers between commas, such as 1,-0.5,2/3, got {word!r}")
    require(int(match["exponent"] or 0) <= 999, f"{name} has an exponent beyond 999 in {word!r}")
    return Fraction(word)


def as_text(number: Fraction) -> str:
    """A decimal where that is exact, otherwise a fraction. `parse_point` reads both."""
    try:
        quotient = _SHORT_DECIMALS.divide(number.numerator, number.denominator)
    except decimal.Inexact:
        return str(number)
    # Normalising drops the zeros of 1.000e+999, but would also turn 10 into 1e+1.
    return f"{_SHORT_DECIMALS.normalize(quotient) if quotient.adjusted() > 20 else quotient:g}"


def exact_point(coordinates: Coordinates, name: str = "point") -> Point:
    """A float stands for the binary number that it holds, so 0.1 is not quite 1/10."""
    try:
        point = tuple(Fraction(_plain(number)) for number in _plain(coordinates))
    except ValueError, OverflowError, TypeError, ZeroDivisionError:
        raise InputError(f"{name} must be a flat sequence of finite numbers") from None
    require(len(point) >= 2, f"{name} needs at least 2 coordinates, got {len(point)}")
    return point


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def clear_denominators(numbers: Sequence[Fraction], spare: int = 1) -> tuple[list[int], int]:
    """The numbers times a scale that makes each a whole multiple of `spare`, and that scale."""
    scale = spare * math.lcm(*(number.denominator for number in numbers))
    return [number.numerator * (scale // number.denominator) for number in numbers], scale


def whole_point(coordinates: Coordinates) -> list[int]:
    """b scaled to even integers: bis(0, b) keeps its pieces, and the midrange of b is whole too."""
    b, _ = clear_denominators(exact_point(coordinates), spare=2)
    require(min(b) < max(b), "point equals the origin, up to a constant added to every coordinate")
    return b


def midrange(b: Sequence[int]) -> int:
    """Halfway between the smallest and the largest of some even integers."""
    return (min(b) + max(b)) // 2
