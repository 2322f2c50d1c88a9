"""Link device code of any kind into one cubin, with nvJitLink."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import nvrtc, nvvm
from ._linking import diagnosis, early_reads, fitting, resolving, whole_program
from ._linking import lto as _lto
from ._linking.inputs import Input, read, read_all
from ._linking.modules import Modules
from ._linking.resolving import Declaration
from ._toolchain import discovery, nvjitlink, ptxas_log
from ._toolchain.cuda_source import as_folders
from .binaries import Binary, Entry, Resources, cubin
from .binaries.elf import Elf
from .errors import LinkError, PerformanceWarning, listing
from .target import Spelling, Target

__all__ = ["Declaration", "Linked", "assembles_for", "knows", "link", "read"]


@dataclass(frozen=True)
class Linked:
    """The result of `link`.

    Attributes:
        target: The target that the code was linked for.
        cubin: The linked machine code.
        log: The log of the linker and the assembler.
        resources: The registers and memory of the entry kernel, or of the first kernel if no entry was named.
        advisories: The assembler's notes on where it made the code slower than it was written.
        modules: A callable that returns the PTX after LTO and the inputs that did not merge into it. Under LTO, each
            call costs another link.
    """

    target: Target
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)
    resources: Resources
    advisories: tuple[str, ...]
    modules: Callable[[], tuple[Binary, ...]] = field(repr=False, compare=False)


def link(
    inputs: Iterable[Input] | Input,
    target: Spelling,
    *,
    lto: bool | None = None,
    entry: str | None = None,
    max_registers: int | None = None,
    debug: bool = False,
    lineinfo: bool = False,
    relocatable: bool = False,
    include_paths: Iterable[str | os.PathLike[str]] = (),
    declarations: Iterable[Declaration] | None = None,
    warn: bool = True,
) -> Linked:
    """Link CUDA C++, PTX, LTO-IR, cubins, fatbins, objects, archives and NVVM IR into one cubin.

    Args:
        inputs: One input or several, each a path, bytes, source text, a `Source` or a `Binary`.
        target: The target to link for.
        lto: Whether sources are compiled to LTO-IR. By default they are if another input is LTO-IR.
        entry: The name of a kernel that the result must hold.
        max_registers: The most registers that a thread may use.
        debug: Whether to include debug information.
        lineinfo: Whether to record source lines.
        relocatable: Whether to make a cubin that can be linked again.
        include_paths: The folders to search for the headers of CUDA C++ inputs.
        declarations: The first input's calls of external functions, each of which is checked against its definition.
            By default they are read from the input, which for LTO-IR costs another link.
        warn: Whether each of the result's advisories is also issued as a `PerformanceWarning`.

    Raises:
        LinkError: The inputs do not fit each other or the target.
        CompileError: A source does not compile.
    """
    target = Target.parse(target)
    if not knows(target):
        target = nvrtc.validate(target)
    complete = declarations is not None
    items, declarations, include_paths = read_all(inputs), tuple(declarations or ()), as_folders(include_paths)
    if lto is None:
        lto = any(isinstance(item, Binary) and item.kind == "ltoir" for item in items)
    build = functools.partial(
        _build, target=target, lto=lto, debug=debug, lineinfo=lineinfo, include_paths=include_paths
    )
    options = _options(max_registers, debug, lineinfo, relocatable)

    passed_over: list[str] = []
    chosen = {binary: list(fitting.choose(binary, target, lto, passed_over)) for binary in map(build, items)}
    entries = [each for binary in chosen if binary.kind != "archive" for each in chosen[binary]]
    archived = [each for binary in chosen if binary.kind == "archive" for each in chosen[binary]]
    try:
        entries += resolving.from_archives(entries, archived, target, [entry] if entry else [])
        keep = resolving.check(entries, target, declarations, complete)
        data, log = _run(entries, target, keep, options)
        kernels = cubin.kernels(Binary("cubin", data))
        if entry and entry not in kernels and _merged(entries):
            keep.add(entry)  # LTO drops a kernel that its module does not mark as used
            data, log = _run(entries, target, keep, options)
            kernels = cubin.kernels(Binary("cubin", data))
    except nvjitlink.Failure as failure:
        raise diagnosis.explain(failure, entries or archived, target, declarations, passed_over) from None

    result = Binary("cubin", data, entries[0].name)
    if message := ptxas_log.variable_immediate(log, listing(each.name for each in _merged(entries) or entries)):
        raise ptxas_log.AssemblyError(message)
    if not relocatable:
        _check_kernels(kernels, entries, entry)
    elif not cubin.is_relocatable(result):
        raise LinkError("This nvJitLink cannot make a relocatable cubin from LTO-IR. Link with lto=False.")
    modules = _defer(_merged(entries), _unmerged(chosen, entries), target, keep, options)
    advisories = ptxas_log.advisories(log)
    if any(map(early_reads.is_unlocated, advisories)):
        advisories = early_reads.located(advisories, modules())
        if not (lineinfo or debug) and any(isinstance(item, nvrtc.Source) for item in items):
            settings = {"lto": lto, "entry": entry, "max_registers": max_registers, "relocatable": relocatable}
            again = link(items, target, lineinfo=True, include_paths=include_paths, warn=False, **settings)  # type: ignore[arg-type]
            advisories = early_reads.merged(advisories, again.advisories)
    for advisory in advisories if warn else ():
        warnings.warn(f"{result.name}: {advisory}", PerformanceWarning, stacklevel=2)
    return Linked(target, data, log, _resources(result, kernels, entry, log), advisories, modules)


def knows(target: Spelling) -> bool:
    """Return whether nvJitLink can generate code for this target. It may be newer than NVRTC, and know more."""
    target = Target.parse(target)
    if discovery.library("nvJitLink").version == nvrtc.version():  # 12.9 may crash when asked about an unknown one
        return target in nvrtc.supported_targets()
    return _takes_ptx_for(target)


def assembles_for(ptx: Input, among: Iterable[Spelling] | None = None) -> tuple[Target, ...]:
    """Return the targets for which ptxas accepts every instruction of a PTX module.

    The targets in `among` are tried, or by default all that the toolkit supports.
    """
    code = read(ptx)
    if not isinstance(code, Binary) or code.kind != "ptx":
        raise LinkError(f"{code.name} is not PTX.")
    return ptxas_log.accepting(code, nvrtc.supported_targets() if among is None else map(Target.parse, among))


@functools.cache
def _takes_ptx_for(target: Target) -> bool:
    return nvjitlink.refusal(Binary("ptx", b".version 7.0\n.target sm_50\n.address_size 64\n"), target) is None


def _options(max_registers: int | None, debug: bool, lineinfo: bool, relocatable: bool) -> list[str]:
    if max_registers is not None and not (str(max_registers).isdigit() and max_registers):
        raise LinkError(f"max_registers must be a positive integer, not {max_registers!r}.")
    if relocatable and discovery.library("nvJitLink").version < (13, 0):
        raise LinkError("A relocatable cubin needs nvJitLink 13.0 or later. Ask for PTX or LTO-IR instead.")
    flags = {"-g": debug, "-lineinfo": lineinfo and not debug, "-r": relocatable}
    return [flag for flag, wanted in {**flags, f"-maxrregcount={max_registers}": max_registers}.items() if wanted]


def _build(
    item: Binary | nvrtc.Source, target: Target, lto: bool, debug: bool, lineinfo: bool, include_paths: Iterable[str]
) -> Binary:
    output = "ltoir" if lto and not debug else "ptx"  # LTO takes debug information from one module only
    if isinstance(item, nvrtc.Source):
        return nvrtc.compile(item, target, output=output, include_paths=include_paths, debug=debug, lineinfo=lineinfo)
    return nvvm.compile(item, target, output=output, libdevice=True) if item.kind == "nvvm" else item


def _merged(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.kind == "ltoir"]


def _unmerged(chosen: dict[Binary, list[Entry]], linked: Collection[Entry]) -> list[Binary]:
    """Containers stay whole where they can, since a later GPU may need another of their entries."""
    kept = []
    for binary, entries in chosen.items():
        rest = [entry.binary for entry in entries if entry.kind != "ltoir" and entry in linked]
        kept += rest if _merged(entries) or not rest else [binary]
    return kept


def _run(entries: Sequence[Entry], target: Target, keep: Collection[str], options: list[str]) -> nvjitlink.Output:
    if not entries:
        raise LinkError("No member of the archives defines the entry kernel.")
    merged = _merged(entries)
    others = [entry.binary for entry in entries if entry.kind != "ltoir"]
    if merged and not _lto.loses_suffix(target):
        return nvjitlink.run(_lto.inputs(entries, target, keep), target, [*options, "-lto", "-Xptxas=-v"])
    lto_log = ""
    if merged:
        data, lto_log = _lto.merge(merged, target, keep, options)
        others.insert(0, Binary("ptx", data, f"{merged[0].name} after LTO"))
    is_program = len(others) == 1 and not {"-g", "-r"} & set(options)
    if is_program and (whole := whole_program.assemble_if_needed(others[0], target, options)):
        return nvjitlink.Output(whole.data, f"{lto_log}\n{whole.log}".strip())
    data, log = nvjitlink.run(others, target, [*options, "-Xptxas=-v"])
    lost_setmaxnreg = ptxas_log.SETMAXNREG_NEEDS_WHOLE_PROGRAM in log
    if is_program and lost_setmaxnreg and (whole := whole_program.assemble(others[0], target, options)):
        data, log = whole.data, early_reads.with_notes_of(whole.log, log)  # its own line numbers are shifted
    return nvjitlink.Output(data, f"{lto_log}\n{log}".strip())


def _check_kernels(kernels: Collection[str], entries: Sequence[Entry], entry: str | None) -> None:
    if entry and entry not in kernels:
        held = f"They hold {listing(map(repr, kernels), 'and')}." if kernels else "They hold none."
        raise LinkError(f"The inputs hold no kernel {entry!r}. {held}")
    if not kernels and _merged(entries):
        raise LinkError(
            f"Nothing is left of {listing((each.name for each in entries), 'and')} after LTO, which keeps only kernels "
            "that are listed in @llvm.used. Name the kernel with entry=."
        )


def _resources(result: Binary, kernels: dict[str, Resources], entry: str | None, log: str) -> Resources:
    entry = entry or next(iter(kernels), "")
    spills = {function: count for function, count in ptxas_log.spills(log).items() if count}
    if spills:
        # The log also lists functions that the link dropped. A callee private to one kernel is named $kernel$callee.
        present = {symbol.name.removeprefix(f"${entry}$") for symbol in Elf(result).symbols()}
        spills = {name: spills[name] for name in spills if name == entry or (name in present and name not in kernels)}
    return dataclasses.replace(kernels.get(entry, Resources()), spill_bytes=sum(spills.values()))


def _defer(
    merged: Sequence[Entry], others: Sequence[Binary], target: Target, keep: Collection[str], options: Sequence[str]
) -> Modules:
    whole = tuple(option for option in options if option != "-r")
    return Modules(tuple(others), tuple(merged), target, frozenset(keep), whole)


def _modules(*link: Any) -> tuple[Binary, ...]:
    """Results that release 0.1.0 pickled name this function."""
    return _defer(*link)()
