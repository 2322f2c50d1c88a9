"""Ready-made kernels, written with the public API alone. Copy one and change it."""

from .attention import attention
from .grouped_matmul import grouped_matmul
from .operands import OperandError
from .product import matmul
from .transpose import transpose

__all__ = ["OperandError", "attention", "grouped_matmul", "matmul", "transpose"]
