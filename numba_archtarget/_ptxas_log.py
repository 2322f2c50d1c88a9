"""What the assembler's log says, put in the user's terms."""

import re
from collections.abc import Sequence

from . import features
from .errors import CompileError, LinkError, TargetError
from .target import Target, listing


class AssemblyError(CompileError, LinkError):
    """PTX does not assemble. That is compiling, but it happens inside the link, so either handler catches it."""


class InstructionTargetError(AssemblyError, TargetError):
    """PTX does not assemble because the target lacks an instruction."""


_REFUSAL = re.compile(
    r"line (\d+); (?:error|fatal) *: ([^\n]*(?:not supported on \.target|requires \.target|cannot be compiled for)[^\n]*)"
)
_ADVISORY = re.compile(r"(?:\((C\d+)\) )?(?:Potential Performance Loss|Advisory): ([^\n]*)")
_SPILLS = re.compile(r"Function properties for (\S+)\n[^\n]*?(\d+) bytes spill stores")
_FIXES = {
    "C7504": "To keep it, link with lto=True and give every input as CUDA C, NVVM IR or LTO-IR.",
    "C7505": "To keep it, build without debug=True.",
    "C7508": "To keep it, give the kernel launch_bounds=(threads, 1) or max_registers.",
}


def advisories(log: str) -> tuple[str, ...]:
    """Each note that the code was made slower than it was written, with the fix where one is known."""
    notes = (f"{text.strip()} {_FIXES.get(code, '')}".strip() for code, text in _ADVISORY.findall(log))
    return tuple(dict.fromkeys(notes))


def spills(log: str) -> dict[str, int]:
    """The bytes that each function spills, from a verbose log."""
    return {function: int(count) for function, count in _SPILLS.findall(log)}


def refused_instructions(log: str) -> list[tuple[int, str]]:
    """The line and the text of each complaint that the target lacks something."""
    return [(int(line), text) for line, text in _REFUSAL.findall(log)]


def lacking(ptx: str, target: Target) -> list[str]:
    """The features that the PTX uses and the target does not have."""
    return [name for name in features.used_by(ptx) if not target.provides(name)]


def instruction_error(log: str, target: Target, ptx: str, users: Sequence[str]) -> InstructionTargetError:
    """The error for PTX that the target cannot assemble. `users` names the inputs that it came from."""
    needs = [f"{name} needs {features.needs(name)}" for name in lacking(ptx, target)]
    return InstructionTargetError(f"{'; '.join(needs)}, but {listing(users, 'and')} is built for {target}.\n{log}")
