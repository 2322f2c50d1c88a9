"""`cache=True`: a kernel from the disk cache, or built and put there.

A kernel has one entry. It stands under the quick key if that is sure of the kernel, and otherwise under the IR key.
"""

import dataclasses
import tokenize
import warnings
from collections.abc import Callable
from typing import Any

from .._frontend.kernel_state import has_moved_quotes
from .._frontend.options import Options
from .._model.compiled_kernel import CompiledKernel, FeatureUse
from .._numba.error_types import CapturedArrayError
from ..codegen import Build, Generated
from ..errors import BundleError, CacheWarning, PerformanceWarning
from ..target import Target
from .key import UncacheableError, generate
from .key.ir import ir_digest
from .key.quick import QuickKey
from .store import FOLDER_VARIABLE, Cache
from .stored_kernel import StoredKernel

_REMEMBERED_EXTENSIONS = 16


def load_or_build(
    function: Callable,
    argtypes: tuple,
    target: Target,
    reason: str,
    options: Options,
    finish: Callable[[Generated, CompiledKernel | None], Build],
) -> Build:
    """The kernel, with as little work as the cache allows. `finish` links its IR, or takes an earlier link."""
    cache = Cache.from_environment()
    quick = QuickKey.of(function, argtypes, target, options)
    stored = StoredKernel.decode(cache.read(quick.digest)) if quick else None
    if quick and stored and (hit := _quick_hit(stored, quick)):
        return _advised(hit)

    generated = generate(function, argtypes, target, reason, options, quick)
    if generated.lowered.captured:
        raise CapturedArrayError(
            f"{function.__qualname__} cannot have cache=True: it reads global device arrays, or those of a closure, "
            "whose addresses are part of its code. Pass them as arguments."
        )
    ir = ir_digest(function, generated)
    if not stored or stored.ir != ir:
        stored = StoredKernel.decode(cache.read(ir))
    built = _advised(finish(generated, stored.compiled)) if stored else finish(generated, None)

    try:
        if not stored and generated.links and ir_digest(function, generated) != ir:
            raise UncacheableError("a linked source changed while it was being compiled")
        again = quick and not quick.extensions.may_matter and QuickKey.of(function, argtypes, target, options)
        is_sure = quick and again and again.whole_digest == quick.whole_digest
        entry = StoredKernel(built.compiled, ir, stored.extensions if stored else ())
        if quick and is_sure and (tied := _tied(entry, generated, quick)):
            store(cache, quick.digest, _encoded(tied))
        elif not stored:
            store(cache, ir, _encoded(entry))
    except UncacheableError as cause:
        warn_not_cached(function, cause)
    return built


def store(cache: Cache, digest: str, payload: bytes) -> None:
    """Write an entry. A folder that does not take it costs only a warning."""
    try:
        cache.write(digest, payload)
    except OSError as error:
        warnings.warn(
            f"The cache in {cache.folder} cannot be written: {error.strerror or error}. "
            f"Make room there, or set {FOLDER_VARIABLE} to another folder.",
            CacheWarning,
            stacklevel=1,
        )


def warn_not_cached(function: Any, reason: UncacheableError) -> None:
    code = function.__code__
    message = f"{function.__qualname__} is not cached on disk: {reason}."
    warnings.warn_explicit(message, CacheWarning, code.co_filename, code.co_firstlineno)


def _advised(hit: Build) -> Build:
    for advisory in hit.compiled.advisories:
        warnings.warn(f"{hit.compiled.name}: {advisory}", PerformanceWarning, stacklevel=3)
    return hit


def _encoded(entry: StoredKernel) -> bytes:
    try:
        return entry.encode()
    except BundleError as error:
        raise UncacheableError("it is larger than an entry may be") from error


def _tied(entry: StoredKernel, generated: Generated, key: QuickKey) -> StoredKernel | None:
    """The entry with all that a hit of the quick key needs, or None if that cannot be had."""
    try:
        listings = generated.listings().pack()
    except (SyntaxError, tokenize.TokenError):  # Numba reads the source file again, and it has been edited
        return None
    known = [link.given for link in key.links]
    lines = {line: index for index, line in enumerate(key.places)} if generated.features else {}
    return entry._replace(
        extensions=(key.extensions.digest, *entry.extensions)[:_REMEMBERED_EXTENSIONS],
        inputs=tuple(known.index(given) for given in generated.links if given in known),
        lines=tuple(lines.get(use.location) for use in generated.features),
        listings=listings,
    )


def _quick_hit(stored: StoredKernel, key: QuickKey) -> Build | None:
    if key.extensions.digest not in stored.extensions or any(map(has_moved_quotes, stored.compiled.advisories)):
        return None
    try:
        inputs = tuple(key.links[index].given for index in stored.inputs)
        features = tuple(
            use if index is None else FeatureUse(use.feature, key.places[index])
            for use, index in zip(stored.compiled.features, stored.lines, strict=True)
        )
    except (LookupError, TypeError, ValueError):
        return None
    compiled = dataclasses.replace(stored.compiled, features=features, from_cache=True)
    return Build(compiled, inputs, packed_listings=stored.listings)
