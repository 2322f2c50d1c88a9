# The one list of top-level names. Editors and type checkers read it, and `__init__.py` makes `__all__` from it.

from . import binaries as binaries
from . import device as device
from . import features as features
from . import kernels as kernels
from . import linker as linker
from . import nvrtc as nvrtc
from . import nvvm as nvvm
from . import simulator as simulator
from ._api.aot import export as export
from ._api.aot import load as load
from ._api.autotune import autotune as autotune
from ._api.install import install as install
from ._api.install import uninstall as uninstall
from ._api.jit import jit as jit
from ._api.requirements import requirements as requirements
from ._api.simulate import simulate as simulate
from ._build.build import compile as compile
from ._frameworks.jax import jax_function as jax_function
from ._frameworks.pytorch import torch_operator as torch_operator
from ._frontend.link_inputs import CUSource as CUSource
from ._model.compiled_kernel import CompiledKernel as CompiledKernel
from ._numba.types import Constant as Constant
from ._numba.types import bfloat16 as bfloat16
from ._numba.types import float8_e4m3 as float8_e4m3
from ._numba.types import float8_e5m2 as float8_e5m2
from ._numba.types import tensor_map_type as tensor_map_type
from .device.asm import asm as asm
from .device.constants import current_target as current_target
from .device.constants import has as has
from .device.loops import static_range as static_range
from .errors import BundleError as BundleError
from .errors import CacheWarning as CacheWarning
from .errors import CompileError as CompileError
from .errors import CompilerWarning as CompilerWarning
from .errors import Error as Error
from .errors import LaunchError as LaunchError
from .errors import LinkError as LinkError
from .errors import PerformanceWarning as PerformanceWarning
from .errors import SimulationError as SimulationError
from .errors import TargetError as TargetError
from .errors import TargetWarning as TargetWarning
from .nvrtc import supported_targets as supported_targets
from .runtime.arrays import ArrayView as ArrayView
from .runtime.gpu import current_device as current_device
from .runtime.streams import stream_handle as stream_handle
from .runtime.tensor_map import TensorMap as TensorMap
from .runtime.workspaces import workspace as workspace
from .target import Target as Target

__version__: str
_SIMULATE: str
