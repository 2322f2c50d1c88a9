"""Device code as bytes: its kind, the targets that it was built for, its symbols and its resources."""

from .binary import Binary
from .cubin import Resources, disassemble

__all__ = ["Binary", "Resources", "disassemble"]
