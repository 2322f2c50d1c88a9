"""What an instruction may ask of the compile that it is part of."""

import contextlib
import functools
import itertools
import linecache
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from llvmlite import ir
from numba import __file__ as numba_file
from numba import cuda

from .. import __file__ as package_file
from .. import features
from .._model.compile_context import Compile, current_compile
from .._model.compiled_kernel import FeatureUse, Location
from .._numba.compiler.locations import lines_in_progress
from ..errors import CompileError, Error, TargetError
from ..target import Target

_I32 = ir.IntType(32)
_SHARED_SPACE = 3
_SHARED_ALIGNMENT = 1024
_SHARED_BASE = "archtarget_tiles"
_ENTRY_REGISTERS = "archtarget_entry_registers"
# Lines in these folders implement what the user wrote, so errors point past them, at their caller.
_LIBRARY_FOLDERS = (Path(package_file).with_name("device"), Path(numba_file).parent, Path(cuda.__file__).parent)


@dataclass
class _Notes:
    """What the instructions in one LLVM module need. Kernels share modules, so each adds these up for itself."""

    features: list[FeatureUse] = field(default_factory=list)
    reservations: list[tuple[str, int, int, Location]] = field(default_factory=list)
    register_questions: list[Location] = field(default_factory=list)
    pair_instructions: list[Location] = field(default_factory=list)
    facts: set[Hashable] = field(default_factory=set)
    questions: dict[str, Callable[[Set[Hashable]], int]] = field(default_factory=dict)
    needs_unrolling: bool = False


_notes: weakref.WeakKeyDictionary[ir.Module, _Notes] = weakref.WeakKeyDictionary()
_reservation_numbers = itertools.count()


def active_target() -> Target:
    """The target being compiled for."""
    return _active().variant.target


def checks_enabled() -> bool:
    """Whether the kernel being compiled has `checks=True`."""
    return _active().variant.checks


def is_profiled() -> bool:
    """Whether it has `profile=True`."""
    return _active().variant.profile


def location() -> Location:
    """The user's line that is being compiled."""
    return _users_line(frame for frame, _ in traceback.walk_stack(sys._getframe())) or Location("<unknown>", 0)


def require(builder: ir.IRBuilder, feature: str, what: str) -> None:
    """Record that `what` needs `feature` here, or refuse a target that lacks it."""
    compile_ = _active()
    target = compile_.variant.target
    if not target.provides(feature):
        raise TargetError(
            f"{what} needs {features.needs(feature)}, but {compile_.name} is being compiled for "
            f"{target} ({compile_.reason}).\n"
            f'Name a target that has it, or put the call under `if nat.has("{feature}"):`.'
        )
    _notes.setdefault(builder.module, _Notes()).features.append(FeatureUse(feature, location()))


def reserve_shared(builder: ir.IRBuilder, nbytes: int, alignment: int) -> ir.Value:
    """The 32-bit shared address of `nbytes` of dynamic shared memory that belong to this call site."""
    if not 0 < alignment <= _SHARED_ALIGNMENT or alignment & (alignment - 1):
        raise CompileError(f"Shared memory is aligned to a power of two up to {_SHARED_ALIGNMENT}, not {alignment}.")
    label = str(next(_reservation_numbers))
    reserve_in(builder.module, label, nbytes, alignment, location())
    return shared_address(builder, label)


def reserve_in(module: ir.Module, label: str, nbytes: int, alignment: int, place: Location) -> None:
    _notes.setdefault(module, _Notes()).reservations.append((_offset_symbol(label), nbytes, alignment, place))


def _offset_symbol(label: str) -> str:
    return f"{_SHARED_BASE}_offset_{label}"


def shared_address(builder: ir.IRBuilder, label: str) -> ir.Value:
    """The address of the reservation with this label, which any module of the kernel may make."""
    name = _offset_symbol(label)
    base = builder.module.globals.get(_SHARED_BASE)
    if base is None:
        base = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), _SHARED_BASE, _SHARED_SPACE)
        base.linkage, base.align = "external", _SHARED_ALIGNMENT
    return builder.add(builder.ptrtoint(base, _I32), builder.call(_late_value(builder.module, name), []))


def entry_registers(builder: ir.IRBuilder) -> ir.Value:
    """The registers that each thread has when the kernel starts, as an i32 that folds to a constant."""
    _notes.setdefault(builder.module, _Notes()).register_questions.append(location())
    return builder.call(_late_value(builder.module, _ENTRY_REGISTERS), [])


def answer_entry_registers(modules: list[ir.Module], registers: int | None) -> None:
    """Give `entry_registers` its value, in the first of `modules`."""
    asked = [place for notes in _notes_of(modules) for place in notes.register_questions]
    if not asked:
        return
    if registers is None:
        raise CompileError(
            f"Moving registers between warpgroups needs a known number of them at the kernel's start.\n"
            f"{quote(asked[0])}\nGive the kernel threads=, launch_bounds= or max_registers=."
        )
    _define_late_value(modules[0], _ENTRY_REGISTERS).ret(_I32(registers))


def note(builder: ir.IRBuilder, fact: Hashable) -> None:
    """Record a fact that code anywhere in the kernel can `ask` about."""
    note_in(builder.module, fact)


def note_in(module: ir.Module, fact: Hashable) -> None:
    _notes.setdefault(module, _Notes()).facts.add(fact)


def facts_of(modules: Iterable[ir.Module]) -> set[Hashable]:
    return {fact for notes in _notes_of(modules) for fact in notes.facts}


def ask(builder: ir.IRBuilder, name: str, answer: Callable[[Set[Hashable]], int]) -> ir.Value:
    """What `answer` makes of all the kernel's facts, as an i32 that folds to a constant. `name` stands for it."""
    symbol = f"archtarget_{name}"
    _notes.setdefault(builder.module, _Notes()).questions[symbol] = answer
    return builder.call(_late_value(builder.module, symbol), [])


def answer_questions(modules: list[ir.Module]) -> None:
    """Give each `ask` its value, in the first of `modules`."""
    facts = facts_of(modules)
    questions = {symbol: answer for notes in _notes_of(modules) for symbol, answer in notes.questions.items()}
    for symbol, answer in questions.items():
        _define_late_value(modules[0], symbol).ret(_I32(int(answer(facts))))


def require_pairs(builder: ir.IRBuilder) -> None:
    """Record that an instruction here works on a pair of blocks."""
    _notes.setdefault(builder.module, _Notes()).pair_instructions.append(location())


def check_pairs(modules: Iterable[ir.Module], cluster: tuple[int, int, int] | None) -> None:
    """Refuse a kernel whose cluster does not consist of the pairs that its instructions work on.

    A kernel that names no cluster gets one at its launch.
    """
    places = [place for notes in _notes_of(modules) for place in notes.pair_instructions]
    if places and cluster and cluster[0] % 2:
        raise CompileError(
            f"A pair is two blocks of a cluster that are neighbours along x, but the kernel has cluster={cluster}.\n"
            f"{quote(places[0])}\n"
            "Give the kernel a cluster with an even number of blocks along x, such as cluster=2."
        )


def require_unrolling(builder: ir.IRBuilder) -> None:
    """Record that an immediate here is a constant only once the loops around it are unrolled."""
    _notes.setdefault(builder.module, _Notes()).needs_unrolling = True


def needs_unrolling(modules: Iterable[ir.Module]) -> bool:
    return any(notes.needs_unrolling for notes in _notes_of(modules))


def features_used(modules: Iterable[ir.Module]) -> tuple[FeatureUse, ...]:
    """Each feature that `modules` need, once for each line that needs it."""
    return tuple(dict.fromkeys(use for notes in _notes_of(modules) for use in notes.features))


def lay_out_shared(modules: list[ir.Module]) -> int:
    """Give each reservation in `modules` its offset, in the first of them, and return the bytes that they take."""
    offsets, total = _shared_offsets(modules)
    # `cuda.shared.array(0, ...)` starts where dynamic shared memory does, so the tiles move to its end.
    at_end = bool(offsets) and any(map(_has_dynamic_array, modules))
    for name, offset in offsets.items():
        builder = _define_late_value(modules[0], name)
        start = _I32(0)
        if at_end:
            size = builder.asm(ir.FunctionType(_I32, []), "mov.u32 $0, %dynamic_smem_size;", "=r", [], False)
            start = builder.and_(builder.sub(size, _I32(total)), _I32(-_SHARED_ALIGNMENT))
        builder.ret(builder.add(start, _I32(offset)))
    return total + (_SHARED_ALIGNMENT - 1 if at_end else 0)


def shared_regions(modules: list[ir.Module]) -> tuple[tuple[int, int, Location], ...]:
    """The offset, size and line of each reservation. None are given where the launch decides their offsets."""
    if any(map(_has_dynamic_array, modules)):
        return ()
    offsets, _ = _shared_offsets(modules)
    reservations = (each for notes in _notes_of(modules) for each in notes.reservations)
    return tuple((offsets[name], nbytes, place) for name, nbytes, _, place in reservations)


def _shared_offsets(modules: list[ir.Module]) -> tuple[dict[str, int], int]:
    reservations = [each for notes in _notes_of(modules) for each in notes.reservations]
    offsets, total = {}, 0
    for name, nbytes, alignment, _ in sorted(reservations, key=lambda each: -each[2]):
        offsets[name] = -(-total // alignment) * alignment
        total = offsets[name] + nbytes
    return offsets, total


@contextlib.contextmanager
def errors_located() -> Iterator[None]:
    """Put the user's file and line under the first line of an error that an instruction raises."""
    try:
        yield
    except Error as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        place = _users_line(reversed(frames))
        if place and '\n  File "' not in str(error):
            cause, *rest = str(error).split("\n")
            error.args = ("\n".join([cause, quote(place), *rest]),)
        raise


def quote(place: Location) -> str:
    """A line of the user's, as error messages show it."""
    linecache.checkcache(place.file)
    text = linecache.getline(place.file, place.line).strip()
    return f'  File "{place.file}", line {place.line}' + (f": {text}" if text else "")


def has_moved_quotes(message: str) -> bool:
    """Whether a message quotes a line that its file no longer has there."""
    quotes = re.finditer(r'^  File "(.*?)", line (\d+).*', message, re.MULTILINE)
    return any(each[0] != quote(Location(each[1], int(each[2]))) for each in quotes)


def _active() -> Compile:
    compile_ = current_compile.get()
    if compile_ is None:
        raise CompileError(
            "This works only while numba-archtarget compiles a kernel: decorate the kernel with nat.jit, "
            "or call nat.install() before it is decorated."
        )
    return compile_


def _notes_of(modules: Iterable[ir.Module]) -> list[_Notes]:
    return [_notes[module] for module in modules if module in _notes]


def _late_value(module: ir.Module, name: str) -> ir.Function:
    """A value that only the whole kernel knows is a function, which the kernel's module defines at the end."""
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(_I32, []), name)


def _define_late_value(module: ir.Module, name: str) -> ir.IRBuilder:
    function = _late_value(module, name)
    function.linkage = "weak_odr"  # NVVM would drop a linkonce function that only a later module calls
    function.attributes.add("alwaysinline")
    return ir.IRBuilder(function.append_basic_block())


def _users_line(innermost_first: Iterable[FrameType]) -> Location | None:
    for file, line in lines_in_progress(innermost_first):
        if is_users(file):
            return Location(file, line)
    return None


@functools.lru_cache(maxsize=256)
def is_users(file: str) -> bool:
    return not any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _has_dynamic_array(module: ir.Module) -> bool:
    return any(
        getattr(value, "addrspace", 0) == _SHARED_SPACE and value.linkage == "external" and value.name != _SHARED_BASE
        for value in module.global_values
    )
