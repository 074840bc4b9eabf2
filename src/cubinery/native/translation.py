"""Compiles plain Python functions over `records` to machine code, so that a simulator reads as it would in Python.

They may have numbers, records and arrays; `if`, `while` and `for` over a range; `min`, `max`, `int`, `float`,
`math.ceil`, `bit_count` and `copy_block`; constants of their module; and calls to others of their kind. An int has 64
bits and wraps, and `//` and `%` are for those that are not negative. A variable keeps the type of its first value.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import linecache
import math
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from cubinery.native.compiler import compiler
from cubinery.native.kinds import BLOCK, copy_block
from cubinery.native.records import Slot, dtype_of, slot_of, slots_of
from cubinery.native.values import F64

_ARITHMETIC = {ast.Add: "add fadd", ast.Sub: "sub fsub", ast.Mult: "mul fmul", ast.Div: "- fdiv", ast.Mod: "srem"}
_ARITHMETIC |= {ast.FloorDiv: "sdiv", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_ARITHMETIC |= {ast.LShift: "shl", ast.RShift: "ashr"}
_COMPARISONS = {ast.Eq: "eq oeq", ast.NotEq: "ne une", ast.Lt: "slt olt", ast.LtE: "sle ole", ast.Gt: "sgt ogt"}
_COMPARISONS |= {ast.GtE: "sge oge", ast.Is: "eq", ast.IsNot: "ne"}


class _Value(NamedTuple):
    kind: Any  # as in a Slot. Addresses are held as integers
    name: str

    def __str__(self) -> str:
        return f"{_spelled(self.kind)} {self.name}"


def _spelled(kind: Any) -> str:
    return "double" if kind is float else "i64"


@cache
def _definitions(path: str) -> dict[int, ast.FunctionDef]:
    tree = ast.parse("".join(linecache.getlines(path)))
    members = (each for node in tree.body for each in (node.body if isinstance(node, ast.ClassDef) else [node]))
    return {each.lineno: each for each in members if isinstance(each, ast.FunctionDef)}


@cache
def _kinds(function: Callable[..., Any]) -> dict[str, Any]:
    hints = get_type_hints(function, include_extras=True)
    if "." in function.__qualname__:
        hints = {"self": function.__globals__[function.__qualname__.partition(".")[0]]} | hints
    return {name: slot_of(hint).kind for name, hint in hints.items()}


def _symbol(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


class _Function:
    def __init__(self, function: Callable[..., Any], called: list[Callable[..., Any]]) -> None:
        self._function, self._called, self._kinds = function, called, _kinds(function)
        self._variables: dict[str, Any] = {}
        self._lines: list[str] = []
        self._loops: list[tuple[str, str]] = []  # where each goes on, and where it ends
        self._count = 0

    def text(self, linkage: str) -> str:
        code, result = self._function.__code__, self._kinds["return"]
        parameters = [_Value(self._kinds[name], f"%{name}.given") for name in code.co_varnames[: code.co_argcount]]
        for name, value in zip(code.co_varnames, parameters, strict=False):
            self._assign(ast.Name(name), value)
        self._run(_definitions(code.co_filename)[code.co_firstlineno].body)
        head = f'define {linkage} {_spelled(result)} @"{_symbol(self._function)}"({", ".join(map(str, parameters))})'
        slots = [f"%{name} = alloca {_spelled(kind)}" for name, kind in self._variables.items()]
        return "\n".join(
            [
                f'{head} nounwind "no-jump-tables"="true" {{',
                *slots,
                *self._lines,
                f"ret {_spelled(result)} zeroinitializer",
                "}",
            ]
        )

    def _fresh(self) -> str:
        self._count += 1
        return f"v.{self._count}"

    def _emit(self, text: str, kind: Any = int) -> _Value:
        self._lines.append(f"%{(name := self._fresh())} = {text}")
        return _Value(kind, f"%{name}")

    def _go(self, label: str, following: str = "") -> None:
        self._lines.append(f"br label %{label}\n{following or self._fresh()}:")

    def _as(self, value: _Value, kind: Any) -> _Value:
        if (value.kind is float) == (kind is float):
            return value._replace(kind=kind)
        if value.kind is float:
            raise TypeError(f"{_symbol(self._function)} puts a float where an int was")
        return self._emit(f"sitofp {value} to double", float)

    def _alike(self, *values: _Value) -> list[_Value]:
        return [self._as(each, float) for each in values] if any(each.kind is float for each in values) else [*values]

    def _test(self, operator: type[ast.cmpop], left: _Value, right: _Value) -> str:
        left, right = self._alike(left, right)
        how = _COMPARISONS[operator].split()[left.kind is float]
        return self._emit(f"{'f' if left.kind is float else 'i'}cmp {how} {left}, {right.name}").name

    def _branch(self, node: ast.expr, yes: str, no: str) -> None:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes)
            case ast.BoolOp(operator, [*firsts, last]):
                for each in firsts:
                    label = self._fresh()
                    self._branch(each, *((label, no) if isinstance(operator, ast.And) else (yes, label)))
                    self._lines.append(f"{label}:")
                self._branch(last, yes, no)
            case ast.Compare(left, [comparison], [right]):
                truth = self._test(type(comparison), self._value(left), self._value(right))
                self._lines.append(f"br i1 {truth}, label %{yes}, label %{no}")
            case _:
                self._branch(ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), yes, no)

    def _choose(self, test: ast.expr, *ways: Callable[[], object]) -> None:
        yes, no, after = (self._fresh() for _ in range(3))
        self._branch(test, yes, no)
        self._lines.append(f"{yes}:")
        for way, following in zip(ways, (no, after), strict=True):
            way()
            self._go(after, following)

    def _global(self, node: ast.expr) -> Any:
        """The object that a name of the module stands for, or None."""
        if isinstance(node, ast.Attribute):
            return getattr(owner, node.attr) if (owner := self._global(node.value)) else None
        is_global = isinstance(node, ast.Name) and node.id not in self._variables
        return self._function.__globals__.get(node.id, getattr(builtins, node.id, None)) if is_global else None  # type: ignore[attr-defined]

    def _place(self, node: ast.expr) -> tuple[Slot, _Value]:
        assert isinstance(node, ast.Attribute | ast.Subscript), ast.unparse(node)
        owner = self._value(node.value)
        if isinstance(node, ast.Attribute):
            slot, offset = slots_of(owner.kind)[node.attr], str(dtype_of(owner.kind).fields[node.attr][1])  # type: ignore[index]
        else:
            slot = owner.kind
            offset = self._emit(f"mul {self._as(self._value(node.slice), int)}, {slot.dtype.itemsize}").name
        return slot, self._emit(f"add {owner}, {offset}", slot.kind)

    def _load(self, slot: Slot, address: _Value) -> _Value:
        if slot.is_inline:
            return address
        pointer = self._emit(f"inttoptr {address._replace(kind=int)} to ptr").name
        if slot.dtype.itemsize == 8:
            return self._emit(f"load {_spelled(slot.kind)}, ptr {pointer}", slot.kind)
        narrow = f"i{8 * slot.dtype.itemsize}"
        loaded = self._emit(f"load {narrow}, ptr {pointer}").name
        return self._emit(f"{'zext' if slot.dtype.kind == 'u' else 'sext'} {narrow} {loaded} to i64")

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            kind = self._variables.setdefault(target.id, value.kind)
            self._lines.append(f"store {self._as(value, kind)}, ptr %{target.id}")
            return
        slot, address = self._place(target)
        stored = str(self._as(value, slot.kind))
        if (narrow := f"i{8 * slot.dtype.itemsize}") != "i64":
            stored = f"{narrow} {self._emit(f'trunc {stored} to {narrow}').name}"
        self._lines.append(f"store {stored}, ptr {self._emit(f'inttoptr i64 {address.name} to ptr').name}")

    def _value(self, node: ast.expr) -> _Value:
        if (known := self._global(node)) is not None:
            node = ast.Constant(known)
        match node:
            case ast.Constant(float(number)):
                return _Value(float, F64.literal(number))
            case ast.Constant(int() | None as number):
                return _Value(int, str(int(number or 0)))
            case ast.Name(name):
                return self._emit(f"load {_spelled(self._variables[name])}, ptr %{name}", self._variables[name])
            case ast.BinOp(left, operator, right):
                a, b = self._alike(self._value(left), self._value(right))
                a, b = (self._as(each, float) if isinstance(operator, ast.Div) else each for each in (a, b))
                return self._emit(f"{_ARITHMETIC[type(operator)].split()[a.kind is float]} {a}, {b.name}", a.kind)
            case ast.UnaryOp(ast.USub() | ast.Invert() as sign, operand):
                return self._value(ast.BinOp(ast.Constant(-isinstance(sign, ast.Invert)), ast.Sub(), operand))
            case ast.UnaryOp() | ast.BoolOp() | ast.Compare():
                return self._value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, chosen, otherwise):
                result = ast.Name(self._fresh())
                self._run([ast.If(test, [ast.Assign([result], chosen)], [ast.Assign([result], otherwise)])])
                return self._value(result)
            case ast.Call(callee, arguments):
                return self._call(callee, list(map(self._value, arguments)))
        return self._load(*self._place(node))

    def _call(self, callee: ast.expr, values: list[_Value]) -> _Value:
        if (function := self._global(callee)) is None and isinstance(callee, ast.Attribute):
            values.insert(0, self._value(callee.value))
            function = getattr(values[0].kind, callee.attr)

        def extreme(a: _Value, b: _Value) -> _Value:
            return self._emit(f"select i1 {self._test(ast.Lt if function is min else ast.Gt, a, b)}, {a}, {b}", a.kind)

        if function in (min, max):
            return reduce(extreme, self._alike(*values))
        if function is float:
            return self._as(values[0], float)
        if function is int:
            return self._emit(f"fptosi {values[0]} to i64")
        if function is math.ceil:  # it stays a float, which may be infinite
            return self._emit(f"call double @llvm.ceil.f64({self._as(values[0], float)})", float)
        if function is int.bit_count:
            return self._emit(f"call i64 @llvm.ctpop.i64({values[0]})")
        if function is copy_block:
            sums = (self._emit(f"add {array}, {at.name}") for array, at in (values[:2], values[2:]))
            target, source = [self._emit(f"inttoptr {each} to ptr").name for each in sums]
            block = self._emit(f"load <{BLOCK} x i8>, ptr {source}, align 1").name
            self._lines.append(f"store <{BLOCK} x i8> {block}, ptr {target}, align 1")
            return _Value(int, "0")
        self._called += [] if function in self._called else [function]
        *kinds, result = _kinds(function).values()
        given = ", ".join(str(self._as(value, kind)) for value, kind in zip(values, kinds, strict=True))
        return self._emit(f'call {_spelled(result)} @"{_symbol(function)}"({given})', result)

    def _loop(self, test: ast.expr, body: list[ast.stmt], step: list[ast.stmt]) -> None:
        start, inside, onward, after = (self._fresh() for _ in range(4))
        self._go(start, start)
        self._branch(test, inside, after)
        self._lines.append(f"{inside}:")
        self._loops.append((onward, after))
        self._run(body)
        self._loops.pop()
        self._go(onward, onward)
        self._run(step)
        self._go(start, after)

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)):
                for target, value in list(zip(targets, map(self._value, sources), strict=True)):
                    self._assign(target, value)
            case ast.Assign(targets, source):
                value = self._value(source)
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, operator, source):
                self._assign(target, self._value(ast.BinOp(target, operator, source)))
            case ast.If(test, body, otherwise):
                self._choose(test, lambda: self._run(body), lambda: self._run(otherwise))
            case ast.While(test, body):
                self._loop(test, body, [])
            case ast.For(counter, ast.Call(ast.Name("range"), [*first, last]), body):
                self._assign(stop := ast.Name(self._fresh()), self._value(last))
                self._assign(counter, self._value(first[0] if first else ast.Constant(0)))
                step = ast.AugAssign(counter, ast.Add(), ast.Constant(1))  # type: ignore[arg-type]
                self._loop(ast.Compare(counter, [ast.Lt()], [stop]), body, [step])
            case ast.Continue() | ast.Break():
                self._go(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(result):
                value = self._as(self._value(result or ast.Constant(0)), self._kinds["return"])
                self._lines.append(f"ret {value}\n{self._fresh()}:")
            case ast.Expr(ast.Call() as call):
                self._value(call)
            case ast.Expr(ast.Constant()) | ast.Assert():  # a docstring, or a hint for mypy
                pass
            case _:
                raise TypeError(f"cannot translate `{ast.unparse(node)}`")


def text_of(function: Callable[..., Any]) -> str:
    """LLVM IR, with the function first."""
    called, texts = [function], ["declare double @llvm.ceil.f64(double)", "declare i64 @llvm.ctpop.i64(i64)"]
    for each in called:  # which grows
        texts.append(_Function(each, called).text("" if each is function else "internal"))
    return "\n".join(texts)


@cache
def translated(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as machine code. It takes a NumPy array for each record or array, and runs without Python's lock.

    What it calls, and its records and constants, must be in its own folder: the code is cached until that changes.
    """
    files = sorted(
        each for path in (function.__code__.co_filename, __file__) for each in Path(path).parent.glob("*.py")
    )
    key = _symbol(function) + "".join(each.read_text("utf-8") for each in files)
    address = compiler().address_of(_symbol(function), key, lambda: text_of(function))
    *types, result = (ctypes.c_double if each is float else ctypes.c_int64 for each in _kinds(function).values())
    native = ctypes.CFUNCTYPE(result, *types)(address)
    return lambda *given: native(*(each.ctypes.data if isinstance(each, np.ndarray) else each for each in given))
