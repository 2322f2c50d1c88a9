"""`numba-archtarget targets`."""

import argparse
from typing import Any

from .. import nvrtc
from ..features import FEATURES
from ..target import Target
from ._output import print_json, print_rows


def main(arguments: argparse.Namespace) -> int:
    targets = list(map(nvrtc.validate, arguments.targets)) or nvrtc.supported_targets()
    if arguments.json:
        print_json(list(map(_row, targets)))
    elif arguments.targets:
        print_rows(list(map(_row, targets)))
    else:
        print_rows([{**_row(target), "provides": _in_brief(target)} for target in targets])
        print("\nA baseline target's PTX also runs on every later GPU. `targets sm_90a` lists all that one provides.")
    return 0


def _row(target: Target) -> dict[str, Any]:
    devices = dict.fromkeys(known.capability for known in nvrtc.supported_targets())
    return {
        "target": str(target),
        "kind": {"": "baseline", "f": "family", "a": "arch-specific"}[target.suffix],
        "runs_on": [f"{major}.{minor}" for major, minor in devices if target.runs_on((major, minor))],
        "provides": _features(target),
    }


def _features(target: Target) -> list[str]:
    return list(filter(target.provides, FEATURES))


def _in_brief(target: Target) -> str:
    """Its features, as what it adds to the richest earlier target that it includes."""
    known = nvrtc.supported_targets()
    included = [other for other in known[: known.index(target)] if target.includes(other)]
    if not included:
        return ", ".join(_features(target))
    base = max(included, key=lambda other: len(_features(other)))
    added = [feature for feature in _features(target) if not base.provides(feature)]
    return f"{base}'s{' + ' * bool(added)}{', '.join(added)}"
