"""Structures that Python fills and translated code works on. A class's annotations give its NumPy dtype.

`int`, `bool` and `float` take 8 bytes. A record or an `Array` is an address, unless it is `Annotated` with a count.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from cubinery.native.kinds import Array, NativeRecord


class Slot(NamedTuple):
    """How something is stored."""

    kind: Any  # int, float, a record's class, or the Slot of an array's elements
    dtype: np.dtype[Any]
    is_inline: bool = False  # the record or the array is here, and not its address


@cache
def slot_of(hint: Any, is_element: bool = False) -> Slot:
    if get_origin(hint) is Annotated:
        inner, extra = slot_of(get_args(hint)[0]), get_args(hint)[1]
        if isinstance(extra, str):
            return inner._replace(dtype=np.dtype(extra))
        is_array = isinstance(inner.kind, Slot)
        return Slot(inner.kind, np.dtype((inner.kind.dtype, (extra,))) if is_array else dtype_of(inner.kind), True)
    if get_origin(hint) is Array:
        return Slot(slot_of(get_args(hint)[0], True), np.dtype("u8"))
    if get_args(hint):  # a record or None, which is an address even in an array
        return slot_of(get_args(hint)[0])
    if issubclass(hint, NativeRecord):
        return Slot(hint, dtype_of(hint), True) if is_element else Slot(hint, np.dtype("u8"))
    return Slot(float, np.dtype("f8")) if hint is float else Slot(int, np.dtype("i8"))


@cache
def slots_of(record: type) -> dict[str, Slot]:
    return {name: slot_of(hint) for name, hint in get_type_hints(record, include_extras=True).items()}


@cache
def dtype_of(record: type) -> np.dtype[Any]:
    return np.dtype([(name, slot.dtype) for name, slot in slots_of(record).items()], align=True)


def records(record: type, count: int = 1, /, **columns: Any) -> NDArray[Any]:
    made = np.zeros(count, dtype_of(record))
    for name, column in columns.items():
        made[name] = column
    return made


def packed(record: type, instances: Sequence[NativeRecord]) -> NDArray[Any]:
    """Of a record that has only numbers."""
    return np.array(list(map(attrgetter(*slots_of(record)), instances)), dtype_of(record))
