"""The advisory for a kernel that computes in float64 although none of its arguments has that type."""

import re

from .._frontend import kernel_state
from .._model.compiled_kernel import Location
from .._numba.compiler import stray_float64
from ..codegen import Generated

_OPENING = "It computes in float64, which is several times slower than float32, although no argument is float64."
_FIX = "Give the function default_bits=32, or write `float32(0.5)`. If float64 is meant, give it default_bits=64."
_ARITHMETIC = re.compile(r"\b(?:add|sub|mul|fma|div|rcp|r?sqrt|min|max)(?:\.\w+)*\.f64\b")
_LINES_SHOWN = 4


def advisories(generated: Generated) -> tuple[str, ...]:
    lowered = generated.lowered
    if generated.options.default_bits == 64 or any(map(stray_float64.holds_float64, lowered.signature.args)):
        return ()
    found = [each for each in stray_float64.find(lowered.annotations()) if kernel_state.is_users(each.line[0])]
    # The compiler narrows much by itself, such as a product with 0.5 that is stored as float32.
    if not found or not _ARITHMETIC.search(generated.ptx):
        return ()
    lines = dict.fromkeys(line for each in found for line in (*each.literals, each.line))
    quotes = [kernel_state.quote(Location(*line)) for line in lines][:_LINES_SHOWN]
    return ("\n".join([_OPENING, *quotes, _FIX]),)


def is_one(advisory: str) -> bool:
    return advisory.startswith(_OPENING)
