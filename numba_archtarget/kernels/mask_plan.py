"""Fits attention's rules to a kernel's tiles, and launches the kernels that list those which a `mask_mod` shows."""

import math
from typing import NamedTuple

import numpy as np

import numba_archtarget as nat

from .attention_arguments import Call, hides_earlier
from .attention_rules import Functions, Rules
from .gemm_layout import flipped
from .list_tiles import WARPS, classify, make_lists
from .operands import rounded_up, scratch


class Tiled(NamedTuple):
    """What a kernel takes of a call. The last two are those of `make_lists`, or None."""

    rules: Rules
    functions: Functions
    previous: nat.ArrayView | None = None
    counter: nat.ArrayView | None = None


def fill_cells(call: Call, cells: nat.ArrayView) -> None:
    blocks = math.prod(cells.shape[:3]) * -(-cells.shape[3] // WARPS)
    classify.configure(blocks, 32 * WARPS, call.stream, dependent=True)(cells, call.rules, call.functions.mask_mod)


def with_cells(call: Call) -> Call:
    if call.functions.mask_mod is None or call.cells:
        return call
    cells = scratch(call.cells_shape, "uint8", call.q, call.stream)
    fill_cells(call, cells)
    return call._replace(cells=cells)


def for_tiles(
    call: Call, height: int, width: int, rows_are_keys: bool = False, previous: bool = False, counter: bool = False
) -> Tiled:
    """Tiles of queries are counted from their end, as `schedules.Causal` does, and tiles of keys from their start.

    With a `mask_mod`, the result also has `previous` and `counter` if they are asked for.
    """
    rules, cells = call.rules, with_cells(call).cells
    if rows_are_keys:
        rows, columns, before, after, *_ = rules
        offsets = {"row_offsets": rules.column_offsets, "column_offsets": rules.row_offsets}
        rules = rules._replace(rows=columns, columns=rows, before=after, after=before, **offsets)
    has_functions = call.functions.score_mod is not None or call.functions.mask_mod is not None
    functions = call.functions._replace(
        hides_earlier=hides_earlier(rules),
        rows_are_keys=rows_are_keys,
        ragged=has_functions and int(rules.columns) % width > 0,
    )
    if cells is None:
        return Tiled(rules, functions)
    outer, down, across = cells.shape[:2], -(-int(rules.rows) // height), -(-int(rules.columns) // width)
    shapes = (*outer, down, 1 + across), previous and (*outer, down, across), counter and (1,)
    listed, *others = (scratch(shape, "int32", call.q, call.stream) if shape else None for shape in shapes)
    first_top = np.int32(0 if rows_are_keys else rounded_up(int(rules.rows), 64) - down * height)
    start = make_lists.configure(math.prod(outer) * (down + across * previous), 32, call.stream, dependent=True)
    start(flipped(cells) if rows_are_keys else cells, listed, *others, rules, first_top, (height, width))
    return Tiled(rules._replace(listed=listed), functions, *others)
