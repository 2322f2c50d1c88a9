"""Decides whether a call goes through PyTorch's operators, in `operators.py`. It never imports PyTorch itself."""

import sys
import threading
from typing import Any


class _State(threading.local):
    is_inside = False  # of an operator, whose own call launches the kernels


state = _State()


def is_for_pytorch(first: Any, second: Any = None, others: Any = ()) -> bool:
    """Whether PyTorch would record, trace or cast a call with these arrays. Plain calls skip its dispatcher."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if type(first) is not torch.Tensor and type(first) is not torch.nn.Parameter:
        return isinstance(first, torch.Tensor) and (torch.compiler.is_compiling() or not state.is_inside)
    if torch.compiler.is_compiling():
        return True
    is_tracked = first.requires_grad or getattr(second, "requires_grad", False)
    if others:
        is_tracked = is_tracked or any(getattr(each, "requires_grad", False) for each in others)
    return (
        (is_tracked and torch.is_grad_enabled()) or first.is_meta or torch.is_autocast_enabled()
    ) and not state.is_inside
