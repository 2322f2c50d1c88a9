"""The source of a fast path as it is being written, and rules that the fast and the general path both apply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class NoFastPath(Exception):
    """Such an argument always takes the general path."""


class Rule:
    """A reason to refuse a value, stated once, as a Python expression that is true when it is broken.

    It may use an array's `{value}` and `{address}`. The general path evaluates the expression and raises.
    The fast path inlines it, and yields to the general path.
    """

    def __init__(self, broken: str, message: str) -> None:
        self.broken, self.message = broken, message
        self.is_broken_by: Callable[[Any, int], bool] = eval(
            f"lambda value, address: {broken.format(value='value', address='address')}"
        )


class Guards:
    """Statements that read a launch's arguments, and return early unless they are like the ones seen before."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """The name by which the source can refer to an object."""
        self.objects[name := f"known{len(self.objects)}"] = value
        return name

    def miss_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return")

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """The statements written within run only under a condition."""
        self.lines.append(f"if {condition}:")
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]

    def enforce(self, rule: Rule, variable: str, address: str) -> None:
        self.miss_if(rule.broken.format(value=variable, address=address))

    def assign(self, variable: str, expression: str) -> str:
        self.lines.append(f"{variable} = {expression}")
        return variable

    def unpack(self, prefix: str, count: int, expression: str) -> Sequence[str]:
        """A variable for each member of a sequence whose length has been tested."""
        variables = [f"{prefix}{position}" for position in range(count)]
        self.assign(f"[{', '.join(variables)}]", expression)
        return variables
