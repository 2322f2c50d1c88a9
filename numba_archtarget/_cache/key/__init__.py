"""Cache keys. The IR key is right for every kernel, and the quick key spares plain ones their typing."""

import pickle
from collections.abc import Callable
from typing import Any

from ... import codegen
from ..._frontend.options import Options
from ..._numba.cache_key import memos
from ..._numba.error_types import NumbaError
from ...errors import Error
from ...target import Target
from . import links
from .extensions import Extensions
from .ir import ir_digest
from .quick import QuickKey
from .request import digest_of
from .values import Fingerprint, UntrustedError

__all__ = ["KernelKey", "UncacheableError"]


class UncacheableError(Exception):
    """Something has no key, or cannot be stored under it. The message says why."""


class KernelKey:
    """The key of one kernel: its quick key where that is sure, and otherwise its IR key, for which it is typed.

    `extra` is for keys of other things that depend on the kernel's code.

    Attributes:
        digest: 64 hex digits, which change whenever the kernel's code does.
        links: The inputs that the kernel may link.
        places: The source lines of its bytecode if it has a quick key, and otherwise those that need a feature.

    Raises:
        UncacheableError: The kernel has to be typed and does not compile, or `extra` cannot be read.
    """

    def __init__(self, function: Callable, argtypes: tuple, target: Target, options: Options, *extra: Any) -> None:
        quick = QuickKey.of(function, argtypes, target, options)
        self._callees = quick.callees if quick else []  # typing has read the others afresh
        if not quick or quick.extensions.may_matter:
            try:
                generated = generate(function, argtypes, target, "for its cache key", options, quick)
            except (Error, NumbaError) as cause:
                raise UncacheableError(f"{function.__name__} does not compile for {target}") from cause
        if quick and not quick.extensions.may_matter:
            self.digest, self.links, self.places = quick.whole_digest, quick.links, quick.places
        else:
            self.digest, self.links = ir_digest(function, generated), list(map(links.identify, generated.links))
            self.places = [use.location for use in generated.features]
        if extra:
            self.digest = digest_of(self.digest, _digest_of_any(extra))

    def forget_compiled(self) -> None:
        """Make the next compile read the kernel's callees afresh, as the key did."""
        memos.forget(self._callees)


def generate(
    function: Callable, argtypes: tuple, target: Target, reason: str, options: Options, quick: QuickKey | None
) -> codegen.Generated:
    """The kernel's IR, from the present values of all that it reads. `quick` learns whether an extension matters."""
    with (
        codegen.compiling(function, target, reason, options.checks, bool(options.profile)),
        (quick.extensions if quick else Extensions()).watched(),
    ):
        return codegen.kernel(function, argtypes, target, reason, options)


def _digest_of_any(values: tuple) -> str:
    try:
        return Fingerprint(values, use="run").digest
    except UntrustedError:
        try:
            return digest_of(pickle.dumps(values))
        except (pickle.PicklingError, TypeError, AttributeError) as cause:
            raise UncacheableError(f"the state of {values!r} cannot be read") from cause
