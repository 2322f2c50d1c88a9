"""Tables for people, and JSON for programs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool = False) -> None:
    """Rows with the same keys, which become the headings."""
    if as_json:
        print_json(rows)
    elif rows:
        _print_columns([[key.replace("_", " ") for key in rows[0]], *(list(row.values()) for row in rows)])


def print_facts(facts: Mapping[str, Any]) -> None:
    """One line for each key."""
    _print_columns([[key.replace("_", " "), value] for key, value in facts.items()])


def _print_columns(lines: Sequence[Sequence[Any]]) -> None:
    cells = [list(map(_cell, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "-"
    return "-" if value is None else str(value)
