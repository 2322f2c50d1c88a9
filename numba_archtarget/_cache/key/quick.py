"""The quick key: a digest of a kernel's bytecode and of all that it reads, worked out without typing it."""

import functools
from collections.abc import Callable
from typing import Self

from ..._frontend.options import Options
from ..._model.compiled_kernel import Location
from ..._numba.cache_key.objects import compiler_lock
from ...target import Target
from .extensions import Extensions
from .request import digest_of, request_digest
from .values import Fingerprint, Function, Linked, UntrustedError


class QuickKey:
    """It stands for the kernel's code wherever none of its `extensions` matters.

    Attributes:
        digest: It leaves out the extensions, and `whole_digest` holds them too.
        links: Every input that the kernel may link. Under one digest, the order is always the same.
    """

    @classmethod
    def of(cls, function: Callable, argtypes: tuple, target: Target, options: Options) -> Self | None:
        """The key, or None if the kernel reads a value of a kind that it does not trust."""
        with compiler_lock:
            try:
                walk = Fingerprint([Linked((each,)) for each in options.link], argtypes, Function(function, "compiled"))
            except UntrustedError:
                return None
            return cls(walk, target, options)

    def __init__(self, walk: Fingerprint, target: Target, options: Options) -> None:
        self._codes, self.links, self.extensions = walk.codes, walk.links, Extensions(walk.classes)
        self.callees = walk.callees
        has_lines = options.debug or options.lineinfo or options.checks or bool(options.profile) or walk.has_lines
        files = [link.files for link in self.links if has_lines or link.has_lines]
        self.digest = digest_of(request_digest(target, options), walk.digest, files, has_lines and self.places)
        self.whole_digest = digest_of(self.digest, self.extensions.digest)

    @functools.cached_property
    def places(self) -> list[Location]:
        """Where each instruction of bytecode stands now. Under one digest, an index always means the same one."""
        places = []
        for code in self._codes:
            places.append(Location(code.co_filename, code.co_firstlineno))
            places.extend(Location(code.co_filename, line or 0) for line, *_ in code.co_positions())
        return places
