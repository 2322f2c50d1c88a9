"""What `attention` and `attention_backward` check of their arguments, and the rules that those amount to."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import operands
from .attention_rules import Functions, Rules
from .list_tiles import CELL
from .operands import OperandError
from .user_functions import may_read_argument, only_adds_to_its_first_argument

MAX_HEAD_SIZE = 256
PAGE_STEP = 8  # TMA's swizzle repeats with this many rows
_INTEGERS = ("int32", "int64")
_FAR = 2**31 - 1  # a side of a window that hides nothing


class BlockMask(NamedTuple):
    """A `mask_mod` that `block_mask` has evaluated. Pass it to `attention` by that keyword."""

    mask_mod: Any
    mask_args: Any
    cells: Any  # of `list_tiles.py`
    lengths: tuple[int, int]  # of the queries and of the keys


class Options(NamedTuple):
    """The keywords that say what is computed, as the user gave them."""

    causal: Any = False
    scale: Any = None
    window: Any = None
    align: Any = "start"
    softcap: Any = None
    score_mod: Any = None
    score_grad: Any = None
    score_args: Any = ()
    mask_mod: Any = None
    mask_args: Any = ()
    query_offsets: Any = None
    key_offsets: Any = None
    deterministic: Any = True
    block_mask: Any = None

    @property
    def mask(self) -> tuple[Any, Any]:
        """The function and its arguments, from either of their two places."""
        return (self.mask_mod, self.mask_args) if self.block_mask is None else self.block_mask[:2]


class Call(NamedTuple):
    """A checked call. The arrays have four axes, also if they are packed."""

    q: nat.ArrayView
    k: nat.ArrayView
    v: nat.ArrayView
    rules: Rules
    functions: Functions
    stream: Any
    key_lengths: nat.ArrayView | None = None
    page_table: nat.ArrayView | None = None
    cells: nat.ArrayView | None = None  # of `list_tiles.py`

    @property
    def is_packed(self) -> bool:
        return self.rules.row_offsets is not None

    @property
    def has_window(self) -> bool:
        """Whether it is closed on both sides."""
        return max(self.rules.before, self.rules.after) < _FAR

    @property
    def is_banded(self) -> bool:
        """Whether queries see different keys, so that tiles differ in their work."""
        return min(self.rules.before, self.rules.after) < _FAR or self.is_packed or self.functions.mask_mod is not None

    @property
    def head_size(self) -> int:
        """That of the kernels. TMA fills smaller heads up with zeros."""
        return max(64, 1 << (max(self.q.shape[3], self.v.shape[3]) - 1).bit_length())

    @property
    def cells_shape(self) -> tuple[int, ...]:
        """A mask that ignores the batch or the head is evaluated once for all."""
        outer = (
            n if may_read_argument(self.functions.mask_mod, axis) else 1 for axis, n in enumerate(self.q.shape[:2])
        )
        return *outer, -(-int(self.rules.rows) // CELL), -(-int(self.rules.columns) // CELL)

    @property
    def inputs(self) -> dict[str, nat.ArrayView]:
        arrays = {"q": self.q, "k": self.k, "v": self.v, "key_lengths": self.key_lengths, "page_table": self.page_table}
        arrays |= {"query_offsets": self.rules.row_offsets, "key_offsets": self.rules.column_offsets}
        arrays |= {"block_mask.cells": self.cells}
        return {name: array for name, array in arrays.items() if array is not None}

    def as_given(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The caller's shape of an array of four axes, or of three if it has a number for each query."""
        if not self.is_packed:
            return shape
        return shape[1:] if len(shape) == 3 else (shape[2], shape[1], shape[3])


def with_batch(array: nat.ArrayView, is_packed: bool) -> nat.ArrayView:
    """A packed array of (tokens, heads, head size), or of (heads, tokens), as a batch of one long sequence."""
    if not is_packed:
        return array
    array = array.transpose(1, 0, 2) if array.ndim == 3 else array
    return array.with_layout((1, *array.shape), (0, *array.strides))


def checked(
    q: Any, k: Any, v: Any, options: Options, stream: Any, key_lengths: Any = None, page_table: Any = None
) -> Call:
    check_options(options)
    is_packed = options.query_offsets is not None
    q = operands.view("q", q, operands.HALVES, [4 - is_packed], stream)
    k, v = (operands.view(name, each, [q.dtype], [4 - is_packed], stream) for name, each in (("k", k), ("v", v)))
    operands.require_rows(q=q, k=k, v=v)
    given, (q, k, v) = (q.shape, k.shape, v.shape), (with_batch(each, is_packed) for each in (q, k, v))
    _check_shapes(q.shape, k.shape, v.shape, given, page_table is not None)
    lengths, table = _cache(key_lengths, page_table, q, k, is_packed, stream)
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    if not math.isfinite(scale):
        raise OperandError(f"`scale` must be a finite number, not {scale}.")
    softcap = options.softcap
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 2.0**-100 < float(softcap) < 2.0**100):
        raise OperandError(f"`softcap` is None or a positive, finite number, not {softcap!r}.")
    keys = min(k.shape[2] * (table.shape[1] if table else 1), operands.MAX_LENGTH)
    sizes = map(np.int32, (q.shape[2], keys, *_band(options)))
    limit = float(np.finfo(np.float32).max) / 2
    factors = np.float32(min(max(scale, -limit), limit)), np.float32(softcap or 1)
    offsets = _offsets(options, q.shape[2] == k.shape[2], stream)
    mask_mod, mask_args = options.mask
    rules = Rules._make((*sizes, *factors, *offsets, tuple(options.score_args), tuple(mask_args), None))
    functions = Functions(options.score_mod, None, mask_mod, softcap is not None, hides_earlier(rules))
    call = Call(q, k, v, rules, functions, stream, lengths, table)
    if options.block_mask is None:
        return call
    check_block_mask(options, q.shape[2], k.shape[2], lengths)
    cells = operands.view_of_shape("block_mask.cells", options.block_mask.cells, "uint8", call.cells_shape, stream)
    return call._replace(cells=cells)


def check_block_mask(options: Options, queries: int, keys: int, key_lengths: Any) -> None:
    if options.query_offsets is not None or key_lengths is not None:
        raise OperandError("`block_mask` goes with neither packed sequences nor a cache. Pass `mask_mod` itself.")
    if options.block_mask.lengths != (queries, keys):
        made = "{} queries and {} keys".format(*options.block_mask.lengths)
        raise OperandError(f"`block_mask` was made for {made}, not for {queries} and {keys}. Make another.")


def hides_earlier(rules: Rules) -> bool:
    return bool(rules.before < _FAR) or rules.row_offsets is not None


def for_gradients(options: Options, functions: Functions) -> Functions:
    """The functions with the derivative of `score_mod`, which must be given unless its source shows it to be 1."""
    slope = options.score_grad
    if (
        options.score_mod is None
        or slope == 1
        or (slope is None and only_adds_to_its_first_argument(options.score_mod))
    ):
        return functions
    if not hasattr(slope, "py_func"):
        raise OperandError(
            "For gradients, `score_mod` needs `score_grad`: a device function of the same arguments that gives its "
            f"derivative with respect to the score, not {slope!r}. If it only adds a bias, pass score_grad=1."
        )
    return functions._replace(score_grad=slope)


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], given: Any, is_paged: bool) -> None:
    rules = {
        "`k` and `v` need the same pages" if is_paged else "all three need the same batch": k[0] == v[0]
        and (is_paged or q[0] == k[0]),
        "`k` and `v` need the same heads and sequence": k[1:3] == v[1:3],
        "the heads of `q` must be a multiple of those of `k`": k[1] > 0 and q[1] % k[1] == 0,
        "`q` and `k` need the same head size": q[3] == k[3],
        f"a head size is 1 to {MAX_HEAD_SIZE}": 0 < q[3] <= MAX_HEAD_SIZE and 0 < v[3] <= MAX_HEAD_SIZE,
        "a softmax needs at least one key": k[0] * k[2] > 0 or 0 in q,
        f"a page holds a multiple of {PAGE_STEP} keys": not is_paged or k[2] % PAGE_STEP == 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        axes = "tokens, heads" if len(given[0]) == 3 else "batch, heads, sequence"
        raise OperandError(
            f"The shapes of `q`, `k` and `v` are {given[0]}, {given[1]} and {given[2]}, read as ({axes}, head size), "
            f"but {', and '.join(broken)}."
        )


def check_options(options: Options) -> None:
    """What can be checked without the arrays, and has to be before an operator of PyTorch takes it."""
    if not isinstance(options.causal, (bool, np.bool_)):
        raise OperandError(
            f"`causal` is True or False, not a {type(options.causal).__name__}. For another mask, use `mask_mod`."
        )
    window = (None, None) if options.window is None else options.window
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (isinstance(side, (int, np.integer)) and side >= -1) for side in window):
        raise OperandError(
            "`window` is (left, right): how many keys a query sees before and after its own, with None or -1 for all. "
            f"It cannot be {window!r}."
        )
    if not isinstance(options.align, str) or options.align.strip().lower() not in ("start", "end"):
        raise OperandError(f"`align` is 'start' or 'end', not {options.align!r}.")
    if options.block_mask is not None and not isinstance(options.block_mask, BlockMask):
        raise OperandError(
            f"`block_mask` is what kernels.block_mask returns, not a {type(options.block_mask).__name__}."
        )
    if options.block_mask is not None and (options.mask_mod is not None or options.mask_args):
        raise OperandError("`block_mask` brings its own `mask_mod` and `mask_args`. Leave those out.")
    for name, function, arguments, parameters in (
        ("score", options.score_mod, options.score_args, "score, batch, head, query, key"),
        ("mask", options.mask_mod, options.mask_args, "batch, head, query, key"),
    ):
        if not isinstance(arguments, (tuple, list)):
            raise OperandError(f"`{name}_args` is a tuple, not a {type(arguments).__name__}. Write (array,).")
        if (function is not None or arguments) and not hasattr(function, "py_func"):
            raise OperandError(
                f"`{name}_mod` is a device function of ({parameters}, *{name}_args), not {function!r}. "
                "Decorate it with nat.jit(device=True)."
            )


def _band(options: Options) -> tuple[int, int, int]:
    """How many keys a query sees before and after its own position, and whether that counts from the end."""
    left, right = (_FAR if side in (None, -1) else min(side, _FAR) for side in options.window or (None, None))
    return left, 0 if options.causal else right, options.align.strip().lower() == "end"


def _offsets(options: Options, has_equal_tokens: bool, stream: Any) -> tuple[Any, Any]:
    if options.query_offsets is None:
        if options.key_offsets is not None:
            raise OperandError("`key_offsets` is for packed sequences, which also need `query_offsets`.")
        return None, None
    queries = keys = operands.view("query_offsets", options.query_offsets, _INTEGERS, [1], stream)
    if options.key_offsets is not None:
        keys = operands.view("key_offsets", options.key_offsets, _INTEGERS, [1], stream)
    elif not has_equal_tokens:
        raise OperandError("`q` and `k` have different numbers of tokens, so `k` needs its own `key_offsets`.")
    if queries.shape != keys.shape or queries.shape[0] < 2:
        raise OperandError(
            "`query_offsets` and `key_offsets` each have the start of every sequence and then the end of the last, but "
            f"their shapes are {queries.shape} and {keys.shape}."
        )
    return queries, keys


def _cache(
    lengths: Any, table: Any, q: nat.ArrayView, k: nat.ArrayView, is_packed: bool, stream: Any
) -> tuple[Any, Any]:
    if lengths is None and table is None:
        return None, None
    if is_packed or lengths is None:
        raise OperandError("`page_table` needs `key_lengths`, and neither goes with `query_offsets`.")
    lengths = operands.view("key_lengths", lengths, _INTEGERS, [1], stream)
    table = None if table is None else operands.view("page_table", table, _INTEGERS, [2], stream)
    if lengths.shape != q.shape[:1] or (table and (table.shape[0] != q.shape[0] or not table.shape[1])):
        shapes = " and ".join(str(each.shape) for each in (lengths, table) if each)
        raise OperandError(
            f"For a batch of {q.shape[0]}, `key_lengths` has the shape ({q.shape[0]},) and `page_table` "
            f"({q.shape[0]}, pages), not {shapes}."
        )
    return lengths, table
