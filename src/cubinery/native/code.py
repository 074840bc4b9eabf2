"""One function that is being traced: its control flow, and the memory that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cubinery.native.values import U32, U64, Operand, Traced, Type

Shape: TypeAlias = "np.dtype[Any]"
Argument: TypeAlias = "Pointer | Traced"


def shape_of(type: Type, *counts: int) -> Shape:
    element = np.dtype(f"{type.kind}{type.bits // 8}")
    return np.dtype((element, counts)) if counts not in ((), (1,)) else element


class Pointer:
    """Memory that a NumPy dtype describes, so that Python and native code agree on every offset.

    An attribute is a field, an index is an element, and an array of numbers is read as one value with many lanes.
    """

    def __init__(self, code: NativeCode, pointer: str, shape: Shape) -> None:
        self._code, self._pointer, self._shape = code, pointer, shape

    def __str__(self) -> str:
        return f"ptr {self._pointer}"

    def offset_by(self, offset: Traced | int, shape: Shape) -> Pointer:
        distance = offset.to(U64) if isinstance(offset, Traced) else f"i64 {offset}"
        return Pointer(self._code, self._code.assign(f"getelementptr i8, {self}, {distance}"), shape)

    def __getattr__(self, name: str) -> Pointer:
        if not self._shape.fields or name not in self._shape.fields:
            raise AttributeError(name)
        shape, offset = self._shape.fields[name][:2]
        return self.offset_by(offset, shape)

    def __getitem__(self, index: Traced | int) -> Pointer:
        """An element of this array; or, if it is none, of the array that starts here."""
        inner = self._shape.shape[1:]
        element = np.dtype((self._shape.base, inner)) if inner else self._shape.base
        return self.offset_by((index.to(U64) if isinstance(index, Traced) else index) * element.itemsize, element)

    def _contents(self) -> tuple[Type, int]:
        element = self._shape.base
        return Type(element.kind, 8 * element.itemsize), self._shape.itemsize // element.itemsize

    def get(self, volatile: bool = False) -> Traced:
        type, lanes = self._contents()
        text = f"load {'volatile ' if volatile else ''}{type.spelled(lanes)}, {self}, align 1"
        return Traced(self._code, self._code.assign(text), type, lanes)

    def set(self, value: Operand, volatile: bool = False) -> None:
        type, lanes = self._contents()
        stored = value.to(type).spread(lanes) if isinstance(value, Traced) else self._code.constant(value, type, lanes)
        self._code.emit(f"store {'volatile ' if volatile else ''}{stored}, {self}, align 1")

    def add(self, value: Operand) -> None:
        old = self.get()
        self.set(old + (value.to(old.type) if isinstance(value, Traced) else value))

    def take_next(self) -> Traced:
        """Count up atomically, and give the number from before."""
        return Traced(self._code, self._code.assign(f"atomicrmw add {self}, i64 1 monotonic"), U64)

    def follow(self, shape: Shape) -> Pointer:
        """What the address that is stored here points at."""
        return self._code.at(self.get(), shape)

    def location(self) -> Traced:
        return Traced(self._code, self._code.assign(f"ptrtoint {self} to i64"), U64)

    def fill(self, byte: int, size: Traced | None = None) -> None:
        count = f"i64 {self._shape.itemsize}" if size is None else str(size.to(U64))
        self._code.external("llvm.memset.p0.i64", "void", [str(self), f"i8 {byte}", count, "i1 0"])


class Definition(NamedTuple):
    text: str  # LLVM IR, which depends on no address
    calls: frozenset[str]  # of our own routines


class NativeModule:
    """Functions that are linked together. `compiled` has the addresses of those that were linked before."""

    def __init__(self, compiled: dict[str, int]) -> None:
        self.compiled = compiled
        self.definitions: dict[str, Definition] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.compiled or name in self.definitions

    def define(self, name: str, body: Callable[..., None], parameters: Iterable[Shape | Type]) -> None:
        """Trace `body`. A dtype is passed by address, and the result is a U32: 0 unless it gives another."""
        code = NativeCode(self)
        arguments = [
            Traced(code, f"%a{index}", each) if isinstance(each, Type) else Pointer(code, f"%a{index}", each)
            for index, each in enumerate(parameters)
        ]
        body(code, *arguments)
        head = f'define i32 @"{name}"({", ".join(map(str, arguments))}) nounwind "no-stack-arg-probe" {{'
        lines = [*code.declarations.values(), head, *code.allocations, *code.lines, "ret i32 0", "}"]
        self.definitions[name] = Definition("\n".join(lines), frozenset(filter(self.__contains__, code.declarations)))


class NativeCode:
    def __init__(self, module: NativeModule) -> None:
        self.module = module
        self.declarations: dict[str, str] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.given: set[int] = set()  # the constants that it may return
        self._count = 0

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, text: str) -> None:
        self.lines.append(text)

    def assign(self, text: str) -> str:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {text}")
        return name

    def constant(self, number: float, type: Type = U32, lanes: int = 1) -> Traced:
        text = type.literal(number)
        return Traced(self, text if lanes == 1 else f"splat ({type.spelled()} {text})", type, lanes)

    def vector(self, numbers: Iterable[float], type: Type = U32) -> Traced:
        items = [f"{type.spelled()} {type.literal(number)}" for number in numbers]
        return Traced(self, f"<{', '.join(items)}>", type, len(items))

    def at(self, address: Traced, shape: Shape) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), shape)

    def scratch(self, type: Type, *counts: int) -> Pointer:
        name, shape = f"%{self._fresh()}", shape_of(type, *counts)
        self.allocations.append(f"{name} = alloca [{shape.itemsize} x i8], align {64 if shape.shape else 8}")
        return Pointer(self, name, shape)

    def variable(self, initial: Traced | int) -> Pointer:
        value = initial if isinstance(initial, Traced) else self.constant(initial)
        place = self.scratch(value.type, value.lanes)
        place.set(value)
        return place

    def external(self, name: str, result: str, arguments: list[str]) -> str:
        """Call an intrinsic, a function of the C library, or a routine."""
        types = (each[: each.index(">") + 1] if each[0] == "<" else each.split()[0] for each in arguments)
        self.declarations[name] = f'declare {result} @"{name}"({", ".join(types)})'
        call = f'call {result} @"{name}"({", ".join(arguments)})'
        if result != "void":
            return self.assign(call)
        self.emit(call)
        return ""

    def call(self, address: Traced, *arguments: Argument) -> Traced:
        callee = self.assign(f"inttoptr {address} to ptr")
        return Traced(self, self.assign(f"call i32 {callee}({', '.join(map(str, arguments))})"), U32)

    def give(self, result: Traced | int = 0) -> None:
        """Return from the function."""
        if not isinstance(result, Traced):
            self.given.add(result)
        self.emit(f"ret {result.to(U32) if isinstance(result, Traced) else self.constant(result)}")
        self.emit(f"{self._fresh()}:")

    @contextmanager
    def when(self, condition: Traced, rarely: bool = False) -> Iterator[None]:
        inside, after = self._fresh(), self._fresh()
        weights = ', !prof !{!"branch_weights", i32 1, i32 200}' if rarely else ""
        self.emit(f"br {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self) -> Iterator[Callable[[Traced], None]]:
        """Repeat until the function that this yields is called with a truth."""
        start, after = self._fresh(), self._fresh()

        def leave_if(condition: Traced) -> None:
            rest = self._fresh()
            self.emit(f"br {condition}, label %{after}, label %{rest}\n{rest}:")

        self.emit(f"br label %{start}\n{start}:")
        yield leave_if
        self.emit(f"br label %{start}\n{after}:")

    def count(self, stop: Traced | int) -> Iterator[Traced]:
        """A native loop, as Python's `range`. The body of the `for` is traced once."""
        counter = self.variable(0)
        with self.loop() as leave_if:
            index = counter.get()
            leave_if(index >= (stop.to(U32) if isinstance(stop, Traced) else stop))
            yield index
            counter.set(index + 1)

    def each_bit(self, mask: Traced) -> Iterator[Traced]:
        rest = self.variable(mask)
        with self.loop() as leave_if:
            bits = rest.get()
            leave_if(bits == 0)
            yield bits.trailing_zeros()
            rest.set(bits & bits - 1)


def code_around(value: Traced) -> NativeCode:
    assert isinstance(value.code, NativeCode)
    return value.code


class Routine:
    """Decorates a function that is compiled once and called, rather than traced into each of its callers."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self._name = body, f"{body.__module__}.{body.__name__}"

    def __call__(self, code: NativeCode, *arguments: Argument) -> Traced:
        if self._name not in code.module:
            kinds = [each.type if isinstance(each, Traced) else each._shape for each in arguments]
            code.module.define(self._name, self._body, kinds)
        return Traced(code, code.external(self._name, "i32", list(map(str, arguments))), U32)
