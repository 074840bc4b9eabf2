"""Translated functions against Python running the same source."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubinery.native.kinds import Array, Int32, NativeRecord
from cubinery.native.records import records
from cubinery.native.translation import translated

LIMIT = 9


class Sums(NativeRecord):
    small: Int32
    total: float
    terms: Annotated[Array[int], 4]

    def add(self, value: float) -> None:
        self.total += value


def mixed(sums: Sums, a: int, b: int, x: float) -> float:
    count = 0
    for at in range(1, a % LIMIT):
        if at == 3 or (not b & 1 and at > 6):
            continue
        sums.terms[at % 4] ^= ~b << at >> 2
        sums.add(min(x, at, b) if b else -x)
        if sums.total > 50:
            break
    while count * count < a:
        count, b = count + 1, count - b
    sums.small = b
    return math.ceil(x) + int(x) * (a > b) + max(sums.small, 0.5) / 4 + a.bit_count() + a // 7


@given(st.integers(0, 5000), st.integers(-999, 999), st.floats(-99, 99))
def test_it_computes_what_python_does(a, b, x):
    native, plain = records(Sums), SimpleNamespace(total=0.0, terms=[0] * 4)
    plain.add = lambda value: Sums.add(plain, value)
    assert translated(mixed)(native, a, b, x) == mixed(plain, a, b, x)
    assert (native["total"][0], native["terms"][0].tolist()) == (plain.total, plain.terms)


def truncating(a: int) -> int:
    a = a / 2
    return a


def test_a_float_is_never_cut_short_silently():
    with pytest.raises(TypeError, match="puts a float where an int was"):
        translated(truncating)
