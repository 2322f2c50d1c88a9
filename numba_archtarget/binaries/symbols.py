"""The names that a piece of device code offers and asks for."""

from collections.abc import Iterable
from typing import NamedTuple, Self


class Prototype(NamedTuple):
    """The widths in bits of a function's result (0 for none) and parameters, which is all that PTX keeps of types."""

    result: int
    parameters: tuple[int, ...]

    @classmethod
    def of(cls, result: int, parameters: Iterable[int]) -> Self:
        """As passed: anything narrower than a register is widened to one."""
        return cls(result and max(result, 32), tuple(max(bits, 32) for bits in parameters))

    def show(self, name: str) -> str:
        result = f"b{self.result}" if self.result else "void"
        return f"{result} {name}({', '.join(f'b{bits}' for bits in self.parameters)})"


class Symbol(NamedTuple):
    name: str
    kind: str  # "function", "kernel" or "variable"
    linkage: str  # "strong", "weak", or "extern" for one that is only referred to
    prototype: Prototype | None = None
