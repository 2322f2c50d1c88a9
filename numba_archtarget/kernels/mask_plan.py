"""Fits attention's rules to a kernel's tiles, and launches the kernels that list those which a `mask_mod` shows."""

import numpy as np

from .attention_arguments import Call, hides_earlier
from .attention_rules import Functions, Rules
from .list_tiles import WARPS, classify, compact
from .operands import rounded_up, scratch
from .user_functions import may_read_argument


def for_tiles(call: Call, height: int, width: int, rows_are_keys: bool = False) -> tuple[Rules, Functions]:
    """Tiles of queries are counted from their end, as `schedules.Causal` does, and tiles of keys from their start."""
    rules = call.rules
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
    if functions.mask_mod is None:
        return rules, functions
    # A mask that ignores the batch or the head is evaluated once for all.
    batches, heads = (
        length if may_read_argument(functions.mask_mod, axis) else 1 for axis, length in enumerate(call.q.shape[:2])
    )
    down, across = -(-int(rules.rows) // height), -(-int(rules.columns) // width)
    listed, lists = scratch((batches, heads, down, 1 + across), "int32", call.q, call.stream), batches * heads * down
    first_top = np.int32(0 if rows_are_keys else rounded_up(int(rules.rows), 64) - down * height)
    classify.configure(lists * across, 32 * WARPS, call.stream)(listed, rules, first_top, (height, width), functions)
    compact.configure(lists, 32, call.stream)(listed.with_layout((lists, 1 + across), listed.strides[2:]))
    return rules._replace(listed=listed), functions
