"""Ready-made kernels: GEMM, grouped GEMM, attention and transpose.

Each kernel's device code is one file that imports only public names, so you can copy it and change it:
`wgmma_matmul.py`, `mma_matmul.py`, `dmma_matmul.py`, `gemv.py`, `halves_matmul.py`, `split_halves.py`,
`residue_matmul.py`, `split_residues.py`, `flag_tiles.py`, `sum_parts.py`, `fold_partials.py`, `strided_copy.py`,
`wgmma_grouped_matmul.py`, `wgmma_grouped_outer.py`, `wgmma_attention.py`, `wgmma_attention_backward.py`,
`wgmma_fused_backward.py`, `backward_passes.py`, `wgmma_decode.py`, `attention_rules.py`, `list_tiles.py` and
`tma_transpose.py`.

The other files run on the host, where they check arguments, choose a configuration and launch.
"""

from .attention import attention, attention_backward, block_mask
from .grouped_matmul import grouped_matmul
from .matmul import matmul, matmul_workspace_bytes
from .operands import OperandError
from .prebuild import prebuild_matmul
from .transpose import transpose

__all__ = [
    "OperandError",
    "attention",
    "attention_backward",
    "block_mask",
    "grouped_matmul",
    "matmul",
    "matmul_workspace_bytes",
    "prebuild_matmul",
    "transpose",
]
