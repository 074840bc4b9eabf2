"""Pack a launch's arguments as the cubin's parameter table says, and refuse those that do not fit it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubinery.binary.names import brief
from cubinery.diagnostics import Error
from cubinery.runtime.backend import Backend, LoadedCode, backend_of
from cubinery.runtime.buffers import Buffer, checked_dtype
from cubinery.runtime.compounds import Key, Structure, arrays_in, laid_out
from cubinery.runtime.foreign import Borrowed, borrow, give_back, is_foreign
from cubinery.runtime.relocation import Reached, relocate, words_of
from cubinery.runtime.signatures import Declared, declared_types
from cubinery.runtime.staging import staged
from cubinery.runtime.tensor_maps import TensorMap
from cubinery.toolchain.cubin import Kernel

_POINTER_BYTES = 8
_FLOAT_FORMATS = {4: "<f", 8: "<d"}
_NUMPY_KINDS = {"b": "integer", "i": "integer", "u": "integer", "f": "float"}
_BY_VALUE = (bytes, bytearray, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


def check_count(kernel: Kernel, count: int) -> None:
    if count != len(kernel.parameters):
        sizes = ", ".join(str(each.size) for each in kernel.parameters)
        raise Error(
            f"{brief(kernel.name)} takes {len(kernel.parameters)} argument"
            f"{'s' if len(kernel.parameters) != 1 else ''}, not {count}",
            f"their sizes in bytes are {sizes}" if sizes else "",
        )


@contextmanager
def packed(
    kernel: Kernel, values: Sequence[object], backend: Backend, stream: int, code: LoadedCode | None = None
) -> Iterator[bytes]:
    """The kernel's parameters, valid for a launch on `stream`.

    Afterwards, NumPy arrays take the results, and other libraries wait for the launch before they use their arrays.
    """
    if values and isinstance(values[-1], Reached) and code:
        with (
            _captured(values[:-1], values[-1], backend, stream, code) as plain,
            packed(kernel, plain, backend, stream) as data,
        ):
            yield data
        return
    check_count(kernel, len(values))
    image = bytearray(max((each.offset + each.size for each in kernel.parameters), default=0))
    arrays: dict[Key, NDArray[Any]] = {}
    borrowed: list[Borrowed] = []
    later: dict[int, object] = {}  # those that need the addresses of arrays
    types = declared_types(kernel.name, len(values))
    for position, (value, parameter) in enumerate(zip(values, kernel.parameters, strict=True), 1):
        if isinstance(value, TensorMap | Structure):
            later[position] = value
            continue
        try:
            argument = _argument(value, parameter.size, types[position - 1], backend, stream)
        except Error as error:
            raise _about(kernel, position, error) from None
        if isinstance(argument, Borrowed):
            borrowed.append(argument)
            struct.pack_into("<Q", image, parameter.offset, argument.address)
        elif isinstance(argument, bytes):
            image[parameter.offset : parameter.offset + parameter.size] = argument
        else:
            later[position] = arrays[position] = argument
    if not (later or borrowed):
        yield bytes(image)
        return
    inner = (
        arrays_in([each if isinstance(each, TensorMap | Structure) else None for each in values])
        if len(later) > len(arrays)
        else {}
    )
    buffers = {key: each for key, each in inner.items() if isinstance(each, Buffer)}
    for key in (key for key, each in buffers.items() if backend_of(each) is not backend):
        raise _about(kernel, key, Error("its buffer is on another device"))
    with staged(
        arrays | {key: each for key, each in inner.items() if not isinstance(each, Buffer)}, backend, stream
    ) as addresses:
        addresses = addresses | {key: each.address for key, each in buffers.items()}
        for position, value in later.items():
            offset, size = kernel.parameters[position - 1].offset, kernel.parameters[position - 1].size
            try:
                data = laid_out(value, position, addresses, backend)[0]
                image[offset : offset + size] = _sized(data, size, type(value).__name__)
            except Error as error:
                raise _about(kernel, position, error) from None
        yield bytes(image)
        give_back(borrowed, backend, stream)


@contextmanager
def _captured(
    values: Sequence[Any], reached: Reached, backend: Backend, stream: int, code: LoadedCode
) -> Iterator[list[bytes]]:
    """The parameters of a captured launch, with every pointer in them and in its memory leading to where that is
    now."""
    on_host = {key: each for key, each in reached.arrays.items() if not isinstance(each, Buffer)}
    targets = {it.target for each in (*(it.pointers for it in values), *reached.pointers.values()) for it in each}
    variables = {key: code.variable(key[1:]) for key in map(str, targets | reached.pointers.keys()) if key[0] == "$"}
    places = {key: (it.address, it.nbytes) for key, it in reached.arrays.items() if key not in on_host} | variables
    with staged(on_host, backend, stream) as addresses:
        places |= {key: (address, on_host[key].nbytes) for key, address in addresses.items()}
        addresses, changes = {key: each[0] for key, each in places.items()}, {}
        for key, pointers in reached.pointers.items():
            backend.download(old := np.empty(places[key][1], np.uint8), addresses[key], stream)
            relocate(new := old.copy(), pointers, addresses, backend)
            backend.upload(addresses[key], new, stream)
            changes[key] = words_of(old), words_of(new)
        yield [laid_out(each, 0, addresses, backend)[0] for each in values]
        for key in on_host.keys() & changes.keys():  # so that an array changes only where the kernel has written
            backend.download(data := np.empty(places[key][1], np.uint8), addresses[key], stream)
            np.copyto(words_of(data), changes[key][0], where=words_of(data) == changes[key][1])
            backend.upload(addresses[key], data, stream)


def _about(kernel: Kernel, position: Key, error: Error) -> Error:
    message, hint = error.diagnostics[0][:2]
    return Error(f"argument {position} of {brief(kernel.name)}: {message}", hint)


def _argument(
    value: object, size: int, declared: Declared, backend: Backend, stream: int
) -> bytes | Borrowed | NDArray[Any]:
    if isinstance(value, np.generic):  # before `float`, from which np.float64 derives
        _check_kind(_NUMPY_KINDS.get(checked_dtype(value.dtype).kind, ""), declared, size)
        return _sized(value.tobytes(), size, value.dtype.name)
    if isinstance(value, int):
        _check_kind("integer", declared, size)
        return _integer(value, size, declared)
    if isinstance(value, float):
        _check_kind("float", declared, size)
        return _float(value, size)
    if isinstance(value, _BY_VALUE):
        return _sized(bytes(value), size, type(value).__name__)
    if not (value is None or isinstance(value, np.ndarray | Buffer) or is_foreign(value)):
        raise Error(f"a {type(value).__name__} cannot be passed", "use a number, a NumPy array, a Buffer or bytes")
    if size != _POINTER_BYTES:
        raise Error(f"it is passed as a pointer, and the parameter has {size} bytes", "are the arguments in order?")
    _check_kind("pointer", declared, size)
    if isinstance(value, np.ndarray) and not value.ndim and declared.kind == "integer":
        raise Error(f"it is an array, and the parameter is `{declared.spelling}`", "pass its value, as `array[()]`")
    if value is None:
        return bytes(size)
    if isinstance(value, Buffer):
        if backend_of(value) is not backend:
            raise Error("the buffer is on another device", "copy it with `write`")
        return struct.pack("<Q", value.address)
    array = value if isinstance(value, np.ndarray) else borrow(value, backend, stream)
    if isinstance(array, np.ndarray):
        checked_dtype(array.dtype)
        if not array.flags.c_contiguous:
            raise Error("the array is not C-contiguous", "pass `np.ascontiguousarray` of it")
    return array


def _check_kind(kind: str, declared: Declared, size: int) -> None:
    is_address = {kind, declared.kind} == {"integer", "pointer"} and size == _POINTER_BYTES
    if kind and declared.kind not in ("", kind) and not is_address:
        hint = "write 2.0 for 2" if (kind, declared.kind) == ("integer", "float") else "are the arguments in order?"
        raise Error(
            f"it is a{'n' if kind == 'integer' else ''} {kind}, and the parameter is `{declared.spelling}`", hint
        )


def _sized(data: bytes, size: int, type_name: str) -> bytes:
    if len(data) != size:
        raise Error(f"this {type_name} has {len(data)} bytes, and the parameter {size}")
    return data


def _integer(value: int, size: int, declared: Declared) -> bytes:
    if not -(1 << 8 * size) <= 2 * value < 2 << 8 * size:
        raise Error(f"{value:#x} does not fit in {size} byte{'s' if size != 1 else ''}")
    if not declared.holds(value, size):
        raise Error(f"{value} does not fit in `{declared.spelling}`", "to pass its bits, use a NumPy scalar")
    return value.to_bytes(size, "little", signed=value < 0)


def _float(value: float, size: int) -> bytes:
    if size not in _FLOAT_FORMATS:
        raise Error(f"a float of {size} bytes has no one format", "use a NumPy scalar, such as `np.float16(1.5)`")
    try:
        return struct.pack(_FLOAT_FORMATS[size], value)
    except OverflowError:
        raise Error(f"{value} does not fit in a float32") from None
