"""The types that translated code is written in. This imports no NumPy."""

from __future__ import annotations

from typing import Annotated, Generic, TypeAlias, TypeVar

T = TypeVar("T")
Int32: TypeAlias = Annotated[int, "i4"]
Byte: TypeAlias = Annotated[int, "u1"]
BLOCK = 16


class NativeRecord:
    """Its methods are translated too."""


class Array(Generic[T]):
    """Elements that lie one after the other, records included. No index is checked."""

    def __getitem__(self, index: int) -> T:
        raise NotImplementedError

    def __setitem__(self, index: int, value: T) -> None:
        raise NotImplementedError


def copy_block(target: Array[Byte], at: int, source: Array[Byte], start: int) -> None:
    """BLOCK bytes at once, wherever they lie."""
    raise NotImplementedError
