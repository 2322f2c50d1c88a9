"""Device code as bytes: its kind, the targets that it was built for, its symbols and its resources."""

from .binary import Binary
from .containers import Entry, contents, targets
from .cubin import Resources, disassemble

__all__ = ["Binary", "Entry", "Resources", "contents", "disassemble", "targets"]
