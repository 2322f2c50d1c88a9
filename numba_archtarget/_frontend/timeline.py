"""The device side of `profile=True`: each warp appends records to global memory, without a branch."""

import contextlib
import hashlib
from collections.abc import Hashable, Iterator, Set

from llvmlite import ir

from .._model.compiled_kernel import Location
from .._model.timeline_format import BLOCKS, CAPACITY, COUNTS, RECORD_WORDS, RECORDS, WARPS, Profile, Site
from . import kernel_state

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_GLOBAL_SPACE = 1
_CURSORS = "timeline"  # in shared memory, the number of records of each warp

# The operands are the cursors, the records and the counts, then the site and the start. One lane speaks for those that
# are here. Blocks that are not recorded start with a full cursor.
_LOCATE = """{ .reg .pred p; .reg .b32 a, b, warp, cursor, slot, now, timer; .reg .b64 to;
    mov.u32 now, %clock; mov.u32 timer, 0;
    mov.u32 a, %tid.z; mov.u32 b, %ntid.y; mov.u32 warp, %tid.y; mad.lo.u32 warp, a, b, warp;
    mov.u32 b, %ntid.x; mov.u32 a, %tid.x; mad.lo.u32 warp, warp, b, a; shr.u32 warp, warp, 5;
    mad.lo.u32 cursor, warp, 4, $0; mov.u32 a, %ctaid.x; mad.lo.u32 warp, a, WARPS, warp;
    activemask.b32 a; bfind.u32 a, a; mov.u32 b, %laneid; setp.eq.u32 p, a, b; mov.u32 slot, 0;"""
_OPEN = """mov.u32 a, %ctaid.y; mov.u32 b, %ctaid.z; or.b32 a, a, b; mov.u32 b, %ctaid.x;
    .reg .pred recorded; setp.lt.u32 recorded, b, BLOCKS; setp.eq.and.u32 recorded, a, 0, recorded;
    selp.b32 a, 0, CAPACITY, recorded; @p st.shared.u32 [cursor], a; bar.warp.sync -1;
    mov.u32 timer, %globaltimer_lo;"""
_APPEND = """@p atom.shared.add.u32 slot, [cursor], 1; setp.lt.and.u32 p, slot, CAPACITY, p;
    mad.lo.u32 a, warp, CAPACITY, slot; mad.wide.u32 to, a, RECORD_BYTES, $1;
    @p st.global.v4.u32 [to], {$3, $4, now, timer};"""
_CLOSE = """mov.u32 timer, %globaltimer_lo; .reg .pred is_here; mov.pred is_here, p;"""
_COUNT = """mov.u32 a, %ctaid.y; mov.u32 b, %ctaid.z; or.b32 a, a, b; setp.eq.and.u32 p, a, 0, is_here;
    setp.lt.and.u32 p, warp, ALL_WARPS, p; add.u32 slot, slot, 1;
    mad.wide.u32 to, warp, 4, $2; @p red.global.max.u32 [to], slot;"""
_NUMBERS = {
    "ALL_WARPS": BLOCKS * WARPS,
    "WARPS": WARPS,
    "BLOCKS": BLOCKS,
    "CAPACITY": CAPACITY,
    "RECORD_BYTES": 4 * RECORD_WORDS,
}
_STEPS = {"entry": (_OPEN, _APPEND), "exit": (_CLOSE, _APPEND, _COUNT)}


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


def instrument(kernel: ir.Function, modules: list[ir.Module], warps: int, path: str, place: Location) -> Profile:
    """Makes each warp of a kernel record its entry and its exit, and returns what all the records mean."""
    builder = ir.IRBuilder()
    ends = [("entry", kernel.entry_basic_block)]
    ends += [("exit", block) for block in kernel.blocks if isinstance(block.terminator, ir.Ret)]
    for kind, block in ends:
        builder.position_before(block.terminator)
        _record(builder, Site(kind, "kernel", *place), _I32(0))
    kernel_state.reserve_in(kernel.module, _CURSORS, 4 * warps, 4, place)
    return Profile(path, _sites(kernel_state.facts_of(modules)))


def _sites(facts: Set[Hashable]) -> tuple[Site, ...]:
    return tuple(sorted(fact for fact in facts if isinstance(fact, Site)))


def _record(builder: ir.IRBuilder, site: Site, start: ir.Value) -> None:
    kernel_state.note(builder, site)
    name = f"site_{hashlib.sha256(ascii(site).encode()).hexdigest()[:16]}"
    operands = [
        kernel_state.shared_address(builder, _CURSORS),
        _address_of(builder, RECORDS, BLOCKS * WARPS * CAPACITY * RECORD_WORDS),
        _address_of(builder, COUNTS, BLOCKS * WARPS),
        kernel_state.ask(builder, name, lambda facts: _sites(facts).index(site)),
        start,
    ]
    text = " ".join(" ".join([_LOCATE, *_STEPS.get(site.kind, [_APPEND]), "}"]).split())
    for word, number in _NUMBERS.items():
        text = text.replace(word, str(number))
    prototype = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    assembly = ir.InlineAsm(prototype, text, "r,l,l,r,r", side_effect=True)
    builder.call(assembly, operands, attrs=("convergent", "nounwind"))


def _address_of(builder: ir.IRBuilder, name: str, words: int) -> ir.Value:
    if name not in builder.module.globals:
        variable = ir.GlobalVariable(builder.module, ir.ArrayType(_I32, words), name, _GLOBAL_SPACE)
        variable.initializer, variable.linkage, variable.align = variable.value_type(None), "weak", 4 * RECORD_WORDS
    return builder.ptrtoint(builder.module.globals[name], _I64)
