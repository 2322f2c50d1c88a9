"""Ready-made kernels: GEMM, grouped GEMM, attention and transpose.

Each kernel's device code is one file that imports only public names, so you can copy it and change it:
`wgmma_matmul.py`, `mma_matmul.py`, `wgmma_grouped_matmul.py`, `wgmma_attention.py`, `tma_transpose.py` and
`strided_copy.py`. The other files run on the host, where they check arguments, choose a configuration and launch.
"""

from .attention import attention
from .grouped_matmul import grouped_matmul
from .matmul import matmul
from .operands import OperandError
from .transpose import transpose

__all__ = ["OperandError", "attention", "grouped_matmul", "matmul", "transpose"]
