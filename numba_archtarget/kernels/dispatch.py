"""Decides whether a call goes through PyTorch's operators, in `operators.py`. It never imports PyTorch itself."""

import sys
import threading
from typing import Any


class _State(threading.local):
    is_inside = False  # of an operator, whose own call launches the kernels


state = _State()


def is_for_pytorch(first: Any, *others: Any) -> bool:
    """Whether PyTorch would record, trace or cast a call with these arrays. Plain calls skip its dispatcher."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(first, torch.Tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    for array in (first, *others):
        if getattr(array, "requires_grad", False) and torch.is_grad_enabled():
            return not state.is_inside
    is_plain = type(first) in (torch.Tensor, torch.nn.Parameter) and not first.is_meta
    return (not is_plain or torch.is_autocast_enabled()) and not state.is_inside
