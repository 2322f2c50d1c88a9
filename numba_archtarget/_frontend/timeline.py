"""The device side of `profile=True`: the first lane of each warp appends records to global memory."""

import contextlib
import hashlib
from collections.abc import Hashable, Iterator, Set

from llvmlite import ir

from .._model.compiled_kernel import Location
from .._model.timeline_format import BLOCKS, CAPACITY, COUNTS, RECORD_WORDS, RECORDS, WARPS, Profile, Site
from . import kernel_state

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_GLOBAL_SPACE = 1

# Each thread keeps where its next record goes, and how many more it may write, in registers of the kernel. A cursor in
# shared memory would wait behind the MMAs that are in flight. The operands are the site and the start, then the records
# and the counts.
_WARP = f"""mov.u32 a, %tid.z; mov.u32 b, %ntid.y; mov.u32 warp, %tid.y; mad.lo.u32 warp, a, b, warp;
    mov.u32 b, %ntid.x; mov.u32 a, %tid.x; mad.lo.u32 warp, warp, b, a; and.b32 a, warp, 31; shr.u32 warp, warp, 5;
    mov.u32 b, %ctaid.y; or.b32 a, a, b; mov.u32 b, %ctaid.z; or.b32 a, a, b; setp.eq.u32 p, a, 0;
    mov.u32 a, %ctaid.x; setp.lt.and.u32 p, a, {BLOCKS}, p; mad.lo.u32 warp, a, {WARPS}, warp;
    mov.u32 timer, %globaltimer_lo;"""
_APPEND = f"""mov.u32 now, %clock; sub.u32 a, now, $1; not.b32 b, now;
    @p st.global.v4.u32 [nat_record], {{$0, timer, a, b}};
    @p add.u64 nat_record, nat_record, {4 * RECORD_WORDS}; @p sub.u32 nat_room, nat_room, 1;"""
_STEPS = {
    "entry": f"""{_WARP} mad.wide.u32 nat_record, warp, {4 * RECORD_WORDS * CAPACITY}, $2;
        selp.b32 nat_room, {CAPACITY}, 0, p; {_APPEND}""",
    "exit": f"""{_WARP} {_APPEND} sub.u32 a, {CAPACITY}, nat_room;
        mad.wide.u32 to, warp, 4, $3; @p st.global.u32 [to], a;""",
}
_ANY_OTHER = f"mov.u32 timer, 0; setp.gt.u32 p, nat_room, 1; {_APPEND}"  # the last record is kept for the exit


@contextlib.contextmanager
def span(builder: ir.IRBuilder, name: str) -> Iterator[None]:
    """With `profile=True`, records the time that the code which is appended meanwhile takes."""
    if not kernel_state.is_profiled():
        yield
        return
    start = builder.asm(ir.FunctionType(_I32, []), "mov.u32 $0, %clock;", "=r", [], side_effect=True)
    yield
    _record(builder, Site("span", name, *kernel_state.location()), start)


def mark(builder: ir.IRBuilder, kind: str, name: str) -> None:
    """With `profile=True`, records the "begin" or the "end" of a named range."""
    if kernel_state.is_profiled():
        _record(builder, Site(kind, name, *kernel_state.location()), _I32(0))


def instrument(kernel: ir.Function, modules: list[ir.Module], path: str, place: Location) -> Profile:
    """Makes each warp of a kernel record its entry and its exit, and returns what all the records mean."""
    builder = ir.IRBuilder()
    ends = [("entry", kernel.entry_basic_block)]
    ends += [("exit", block) for block in kernel.blocks if isinstance(block.terminator, ir.Ret)]
    for kind, block in ends:
        builder.position_before(block.terminator)
        _record(builder, Site(kind, "kernel", *place), _I32(0))
    return Profile(path, _sites(kernel_state.facts_of(modules)))


def _sites(facts: Set[Hashable]) -> tuple[Site, ...]:
    return tuple(sorted(fact for fact in facts if isinstance(fact, Site)))


def _record(builder: ir.IRBuilder, site: Site, start: ir.Value) -> None:
    kernel_state.note(builder, site)
    name = f"site_{hashlib.sha256(ascii(site).encode()).hexdigest()[:16]}"
    operands = [kernel_state.ask(builder, name, lambda facts: _sites(facts).index(site)), start]
    if site.kind in _STEPS:
        words = BLOCKS * WARPS * CAPACITY * RECORD_WORDS
        operands += _address_of(builder, RECORDS, words), _address_of(builder, COUNTS, BLOCKS * WARPS)
    text = f"""{".reg .b64 nat_record; .reg .b32 nat_room;" * (site.kind == "entry")}
        {{ .reg .pred p; .reg .b32 a, b, warp, now, timer; .reg .b64 to;
        {_STEPS.get(site.kind, _ANY_OTHER)} }}"""
    prototype = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(prototype, " ".join(text.split()), ",".join("rrll"[: len(operands)]), operands, side_effect=True)


def _address_of(builder: ir.IRBuilder, name: str, words: int) -> ir.Value:
    if name not in builder.module.globals:
        variable = ir.GlobalVariable(builder.module, ir.ArrayType(_I32, words), name, _GLOBAL_SPACE)
        variable.initializer, variable.linkage, variable.align = variable.value_type(None), "weak", 4 * RECORD_WORDS
    return builder.ptrtoint(builder.module.globals[name], _I64)
