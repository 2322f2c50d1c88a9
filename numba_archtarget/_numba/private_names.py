"""Every name outside the public API of numba-cuda, Numba, llvmlite and cuda-core that this package reads or patches.

The check at import looks for each of them, and `replacing` patches no other.
"""

from typing import NamedTuple


class PrivateName(NamedTuple):
    """One attribute of a module, a class, or the instances of a class."""

    owner: str  # as `pkgutil.resolve_name` takes it
    name: str
    patched: bool
    method: str | None  # for an instance attribute or a local variable, the owner's method that assigns it

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"


def _names(owner: str, reads: str = "", *, patches: str = "", set_in: str | None = None) -> list[PrivateName]:
    """`reads` also lists the methods that we override. An owner that starts with a dot is in `numba.cuda`."""
    owner = f"numba.cuda{owner}" if owner.startswith(".") else owner
    return [PrivateName(owner, name, name in patches.split(), set_in) for name in f"{reads} {patches}".split()]


# Importing these takes longer than a whole cache hit, so the check reads their bytecode.
SLOW_MODULES = frozenset({"numba.cuda.cudadecl", "numba.cuda.cudaimpl"})

PRIVATE_NAMES = (
    *_names(".args", "ArgHint wrap_arg"),
    *_names(".codegen:CUDACodeLibrary", "add_linking_file get_function"),
    *_names(
        ".codegen:CUDACodeLibrary",
        "finalize get_asm_strs get_cubin get_cufunc get_linkerinfo get_llvm_str get_lto_ptx get_ltoir get_sass "
        "get_sass_cfg llvm_strs",
    ),
    *_names(
        ".codegen:CUDACodeLibrary",
        "_linking_files _linking_libraries _module needs_cudadevrt referenced_objects use_cooperative",
        set_in="__init__",
    ),
    *_names(
        ".compiler",
        "ExternFunction compile_cuda kernel_fixup",
        patches="compile compile_all compile_for_current_device compile_ptx compile_ptx_for_current_device",
    ),
    *_names(".compiler:DefaultPassBuilder", patches="define_untyped_pipeline"),
    *_names(".core.analysis", "compute_cfg_from_blocks compute_use_defs must_use_alloca"),
    *_names(".core.base:BaseContext", "_defns _get_constants _registries", set_in="__init__"),
    *_names(".core.base:BaseContext", patches="get_function get_getattr"),
    *_names(".core.base:BaseContext", patches="cached_internal_func", set_in="__init__"),
    *_names(".core.base:OverloadSelector", "_cache versions", set_in="__init__"),
    *_names(".core.base:OverloadSelector", patches="find"),
    *_names(".core.callconv:CUDACABICallConv", patches="call_function get_return_type return_value"),
    *_names(".core.compiler_lock", "global_compiler_lock"),
    *_names(".core.compiler_machinery", "FunctionPass PassManager register_pass"),
    *_names(".core.compiler_machinery:CompilerPass", "_name", set_in="name"),
    *_names(
        ".core.config",
        "BOUNDSCHECK CUDA_DEBUGINFO_DEFAULT CUDA_DEFAULT_PTX_CC CUDA_ENABLE_NRT CUDA_NRT_STATS "
        "CUDA_NVRTC_EXTRA_SEARCH_PATHS CUDA_WARN_ON_IMPLICIT_COPY DEBUG_JIT DEBUG_NRT DISABLE_CUDA "
        "DISABLE_PERFORMANCE_WARNINGS DUMP_ASSEMBLY ENABLE_CUDASIM EXTEND_VARIABLE_LIFETIMES FORCE_CUDA_CC OPT "
        "reload_config",
    ),
    *_names(".core.consts", "ConstantInference"),
    *_names(
        ".core.errors",
        "NumbaInvalidConfigWarning NumbaPerformanceWarning NumbaWarning TypingError WarningsFixer",
    ),
    *_names(".core.imputils", "Registry builtin_registry lower_constant"),
    *_names(
        ".core.ir",
        "Assign Const Expr Global Jump SetItem arg_types assign_types branch_types const_types dynamicraise_types "
        "expr_types freevar_types global_types return_types setitem_types staticraise_types staticsetitem_types "
        "var_types",
    ),
    *_names(".core.ir:FunctionIR", "_consts", set_in="_reset_analysis_variables"),
    *_names(".core.ir:FunctionIR", "_definitions", set_in="__init__"),
    *_names(".core.ir_utils", "build_definitions"),
    *_names(".core.postproc", "VariableLifetime"),
    *_names(".core.postproc:PostProcessor", patches="run"),
    *_names(".core.rewrites", "rewrite_registry"),
    *_names(".core.sigutils", "normalize_signature"),
    *_names(".core.transforms", "canonicalize_cfg"),
    *_names(".core.typed_passes", "type_inference_stage"),
    *_names(".core.typeinfer:ConstraintNetwork", "propagate"),
    *_names(".core.typeinfer:ConstraintNetwork", "constraint", set_in="propagate"),
    *_names(".core.typeinfer:TypeInferer", "constrain_statement seed_argument", patches="propagate typeof_expr"),
    *_names(
        ".core.typeinfer",
        "CallConstraint ExhaustIterConstraint GetAttrConstraint IntrinsicCallConstraint Propagate "
        "SetItemConstraint StaticGetItemConstraint StaticSetItemConstraint",
    ),
    *_names(".core.untyped_passes", "LiteralPropagationSubPipelinePass ReconstructSSA"),
    *_names(".cudadecl", "registry"),
    *_names(".cext.mviewbuf", "MemAlloc"),
    *_names(".cudadrv.devicearray", "auto_device", patches="_to_strided_memory_view"),
    *_names(".cudadrv.devicearray:DeviceNDArray", patches="__getitem__ __setitem__"),
    *_names(
        ".cudadrv.devicearray:DeviceNDArrayBase", "_strided_memory_view_shim", patches="copy_to_device copy_to_host"
    ),
    *_names(".cudadrv.devices:_DeviceList", patches="lst"),
    *_names(".cudadrv.devices:_DeviceContextManager", patches="get_primary_context", set_in="__init__"),
    *_names(".cudadrv.driver", "Context CudaAPIError Device Event LinkerError Stream binding driver"),
    *_names(".cudadrv.driver", "HostOnlyCUDAMemoryManager MemoryInfo is_device_memory"),
    *_names(".cudadrv.driver:Driver", "devices initialization_error is_initialized pid", set_in="__init__"),
    *_names(".cudadrv.driver:MemoryPointer", patches="__init__"),
    *_names(".cudadrv.driver:PinnedMemory", "_buflen_ _bufptr_", set_in="__init__"),
    *_names(".cudadrv.driver:CudaPythonModule", "get_function"),
    *_names(".cudadrv.driver:Device", "primary_context", set_in="get_primary_context"),
    *_names(".cudadrv.error", "NvvmError"),
    *_names(".cudadrv.nvvm", "llvm_replace set_launch_bounds"),
    *_names(".cudaimpl", "registry", patches="_generic_array"),
    *_names(".datamodel:default_manager", "_handlers"),
    *_names(".datamodel.manager", "DataModelManager"),
    *_names(".decorators", patches="CUDADispatcher jit"),
    *_names(".descriptor", "CUDATarget cuda_target"),
    *_names(".dispatcher", "_LAUNCH_CONFIG_KW _dispatcher", patches="CUDADispatcher"),
    *_names(".dispatcher:_dispatcher.Dispatcher", "_can_compile _cuda_call"),
    *_names(
        ".dispatcher:CUDADispatcher",
        "_get_launch_config_specialization _rebuild _reduce_states _reset_overloads _select_launch_config_dispatcher "
        "_update_launch_config_sensitivity add_overload compile_device",
        patches="_numba_type_ call compile forall get_call_template get_const_mem_size get_local_mem_per_thread "
        "get_max_threads_per_block get_overload get_regs_per_thread get_shared_mem_per_block inspect_asm inspect_llvm "
        "inspect_lto_ptx inspect_sass inspect_types specialize",
    ),
    *_names(
        ".dispatcher:CUDADispatcher",
        "_cache _cache_hits _cache_misses _compiling_counter _specialized",
        set_in="__init__",
    ),
    *_names(".dispatcher:_Kernel", "NRT_functions initialize_once maybe_link_nrt"),
    *_names(".dispatcher:_Kernel", "_codelibrary _type_annotation", set_in="__init__"),
    *_names(".dispatcher:_LaunchConfiguration", "_pop_args _push_args"),
    *_names(".dispatcher:_LaunchConfiguration", "_kernel_launch_config_sensitive", set_in="__init__"),
    *_names(".errors", "normalize_kernel_dimensions"),
    *_names(".extending:_Intrinsic", "_ctor_kwargs _defn _name _prefer_literal", set_in="__init__"),
    *_names(".itanium_mangler", "mangle"),
    *_names(".lowering:BaseLower", "lower_block"),
    *_names(".lowering:CUDALower", patches="lower_normal_function"),
    *_names(".lowering:Lower", patches="_find_singly_assigned_variable"),
    *_names(".lowering:Lower", "_blk_local_varmap _singly_assigned_vars", set_in="_find_singly_assigned_variable"),
    *_names(".memory_management.nrt", patches="launch"),
    *_names(
        ".memory_management.nrt:rtsys",
        "ensure_initialized set_memsys_to_module",
        patches="_compile_memsys_module _memsys_module",
    ),
    *_names(".models:cuda_data_manager", "_handlers"),
    *_names(".np.numpy_support", "as_dtype errors from_dtype"),
    *_names(".target:CUDATargetContext", patches="cast"),
    *_names(".target:CUDATypingContext", patches="resolve_getattr resolve_setattr unify_pairs"),
    *_names(".target:CUDATypingContext", "_CUDATypingContext__dispatcher", set_in="resolve_value_type"),
    *_names(".target:CUDATypingContext", "_registries", set_in="__init__"),
    *_names(".typeconv", "Conversion"),
    *_names(".types:Type", "_is_internal"),
    *_names(".types:int32", "_code"),
    *_names(".types:Literal", "_literal_init ctor_map"),
    *_names(".typing.context:BaseContext", patches="resolve_function_type"),
    *_names(".typing.templates", "Registry builtin_registry"),
    *_names(".typing.templates:_IntrinsicTemplate", "_definition_func", set_in="generic"),
    *_names(".typing.templates:_OverloadAttributeTemplate", "_attr", set_in="_resolve"),
    *_names(".typing.templates:_OverloadFunctionTemplate", "_impl_cache", set_in="_get_impl"),
    *_names(".typing.templates:_OverloadFunctionTemplate", "_overload_func", set_in="_build_impl"),
    *_names(".typing.typeof", "Purpose typeof"),
    *_names("cuda.core._utils.cuda_utils", "CUDAError NVRTCError"),
    *_names("cuda.core.utils:StridedMemoryView", "_layout"),
    *_names("llvmlite.ir.values:ArgumentAttributes", "_to_list"),
    *_names("numba.core.dispatcher", "Dispatcher"),
    *_names("numba.core.errors", "NumbaError TypingError"),
    *_names("numba.core.extending", "_Intrinsic"),
    *_names("numba.core.imputils", "Registry builtin_registry"),
    *_names("numba.core.target_extension", "target_registry", patches="dispatcher_registry"),
    *_names("numba.core.typing.templates", "Registry Signature builtin_registry"),
    *_names("numba.core.typing.typeof", "typeof_impl"),
)
