"""Methods of numba-cuda's compiler that are replaced for the length of our compiles."""

from collections import Counter
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core import analysis, postproc, transforms
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.callconv import CUDACABICallConv
from numba.cuda.lowering import Lower

_NUMBA_C_ABI = dict(vars(CUDACABICallConv))
_numba_post_process = postproc.PostProcessor.run


# numba-cuda gives a void function of the C ABI a pointer for a result, which no C definition matches.
def get_return_type(self: Any, result: types.Type) -> ir.Type:
    return ir.VoidType() if result == types.void else _NUMBA_C_ABI["get_return_type"](self, result)


def return_value(self: Any, builder: ir.IRBuilder, value: ir.Value) -> Any:
    if builder.function.ftype.return_type == ir.VoidType():
        return builder.ret_void()
    return _NUMBA_C_ABI["return_value"](self, builder, value)


def call_function(self: Any, builder: ir.IRBuilder, callee: ir.Function, result: types.Type, *arguments: Any) -> tuple:
    status, value = _NUMBA_C_ABI["call_function"](self, builder, callee, result, *arguments)
    return status, self.context.get_dummy_value() if result == types.void else value


def _find_singly_assigned_variable(self: Any) -> None:
    """Find the variables that need no stack slot. numba-cuda reads a block once for each, which is quadratic."""
    blocks = self.func_ir.blocks
    self._singly_assigned_vars, self._blk_local_varmap = set(), {}
    if not self.func_ir.func_id.is_generator:
        assigned = Counter(each.target.name for b in blocks.values() for each in b.find_insts(numba_ir.assign_types))
        outlive_a_block = analysis.must_use_alloca(blocks).union(*analysis.compute_use_defs(blocks).usemap.values())
        self._singly_assigned_vars = {name for name, times in assigned.items() if times == 1} - outlive_a_block


def _post_process(self: Any, emit_dels: bool = False, extend_lifetimes: bool = False) -> None:
    """numba-cuda works out which variables are live after nearly every pass, which only generators and `del` need."""
    func_ir = self.func_ir
    if emit_dels or func_ir.is_generator:
        return _numba_post_process(self, emit_dels, extend_lifetimes)
    func_ir.blocks = transforms.canonicalize_cfg(func_ir.blocks)
    func_ir.variable_lifetime, func_ir.generator_info = postproc.VariableLifetime(func_ir.blocks), None
    return None


REPLACEMENTS = [
    (postproc.PostProcessor, "run", _post_process),
    *((CUDACABICallConv, each.__name__, each) for each in (get_return_type, return_value, call_function)),
    (Lower, "_find_singly_assigned_variable", _find_singly_assigned_variable),
]
