"""Turns traced functions into machine code for this CPU. What is linked stays for the life of the process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]

from cubinery.diagnostics import Error
from cubinery.forks import Lock
from cubinery.native.code import NativeModule, Shape
from cubinery.native.objects import ObjectCache
from cubinery.native.values import U32, Type
from cubinery.version import __version__

_lock = Lock(delays_fork=True)  # LLVM and llvmlite have locks of their own, which a child could not free


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(cpu[0])
        self._machine = target.create_target_machine(*cpu[1:], opt=1, reloc="pic", codemodel="small")
        self._for_any_cpu = target.create_target_machine(opt=2, reloc="pic", codemodel="small")
        self._objects = ObjectCache(f"{__version__} {llvm.llvm_version_info} {cpu}")
        self._linker = llvm.create_lljit_compiler(suppress_errors=True)
        self._libraries: list[Any] = []
        self.addresses: dict[str, int] = {}

    @contextmanager
    def module(self) -> Iterator[NativeModule]:
        """Whatever is defined in it has its entry in `addresses` afterwards."""
        with _lock:
            module = NativeModule(self.addresses)
            yield module
            if module.definitions:
                calls = {callee for each in module.definitions.values() for callee in each.calls}
                self._link(
                    {name: self._objects.get(each.text, self._compile) for name, each in module.definitions.items()},
                    calls,
                )

    def address_of(self, name: str, key: str, text: Callable[[], str]) -> int:
        """Of a function that calls no other. Its `text` is not asked for if the cache has something under `key`."""
        with _lock:
            if name not in self.addresses:
                self._link({name: self._objects.get(key, lambda _: self._compile(text()))}, set())
            return self.addresses[name]

    def bare_code(self, text: str) -> bytes:
        """What runs at any address on any CPU of this kind, from its first byte. Empty if it would need linking."""
        with _lock:
            compiled = llvm.ObjectFileRef.from_data(self._compile(text, self._for_any_cpu))
            sections = {each.name(): each.data() for each in compiled.sections()}
        return b"" if sections.keys() & {b".rel.text", b".rela.text"} else bytes(sections.get(b".text", b""))

    def _compile(self, text: str, machine: Any = None) -> bytes:
        machine = machine or self._machine
        parsed = llvm.parse_assembly(text, llvm.create_context())
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(parsed))

    def _link(self, objects: dict[str, bytes], calls: set[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, code in objects.items():
            builder.add_object_img(code).export_symbol(name)
        for callee in calls & self.addresses.keys():
            builder.import_symbol(callee, self.addresses[callee])
        self._libraries.append(None)  # its name stays taken even if linking is interrupted
        try:
            library = self._libraries[-1] = builder.link(self._linker, f"library{len(self._libraries)}")
        except RuntimeError as error:
            raise Error(f"the emulator cannot link its code on this machine: {error}") from None
        self.addresses.update({name: library[name] for name in objects})


_only = cache(Compiler)


def compiler() -> Compiler:
    with _lock:
        return _only()


def entry_point(name: str, body: Callable[..., None], parameters: Sequence[Shape | Type]) -> Callable[..., int]:
    """Compile a function for Python to call, with an address for each dtype. It runs without Python's lock."""
    with compiler().module() as module:
        module.define(name, body, parameters)
    types = [ctypes.c_uint32 if each is U32 else ctypes.c_uint64 for each in parameters]
    return ctypes.CFUNCTYPE(ctypes.c_uint32, *types)(compiler().addresses[name])
