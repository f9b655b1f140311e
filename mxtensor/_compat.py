"""Every private torch name that the package uses, since a release may change them. One test probes them all."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey as DispatchKey
from torch._C import DispatchKeySet as DispatchKeySet
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Plain aliases, so that hot paths pay for no call of ours and Dynamo recognizes them.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
forbid_data_ptr = torch._C._set_throw_on_mutable_data_ptr
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
takes_data_of = torch._has_compatible_shallow_copy_type
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
has_functorch_transforms = torch._C._are_functorch_transforms_active
next_node_number = torch._C._autograd._get_sequence_nr
number_of_node = methodcaller("_sequence_nr")
forward_ad_level = partial(getattr, torch.autograd.forward_ad, "_current_level")

grouped_mm = torch._grouped_mm
scaled_mm = torch._scaled_mm
scaled_grouped_mm = torch._scaled_grouped_mm
functional_collectives = torch.ops._c10d_functional
aten_grouped_mm = torch.ops.aten._grouped_mm.default
aten_pin_memory = torch.ops.aten._pin_memory.default
aten_takes_data_of = torch.ops.aten._has_compatible_shallow_copy_type.default
aten_to_copy = torch.ops.aten._to_copy.default
aten_unsafe_view = torch.ops.aten._unsafe_view.default

schema_of = attrgetter("_schema")
version_of = attrgetter("_version")
# A module's own tables, which take any name and any tensor.
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
children_of = attrgetter("_modules")
hooks_of = attrgetter("_forward_hooks")
pre_hooks_of = attrgetter("_forward_pre_hooks")

# These resolve lazy conjugates, negations and zeros. Without them a kernel reads the memory as it is, and is wrong.
LAZY_VALUES = DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)
AUTOCASTS = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)


@cache
def has_kernel(func: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


def linking_views(enabled: bool = True) -> Any:
    """Lets views share their base's version counter."""
    return torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, not enabled)


def run_composite(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decompose(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a composite operator's parts. Inference mode skips the dispatch key at which torch does that itself."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            with torch.overrides.enable_reentrant_dispatch():
                callers = torch._C._dispatch_tls_local_exclude_set()
            for key in AUTOCASTS:  # The parts are cast, unless the whole has been.
                if not callers.has(key) and not has_kernel(func, key.name):
                    stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return run_composite(func, *args, **kwargs)


def in_dispatch(run: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Turns back on what torch turns off inside `__torch_dispatch__`, where handlers and its own kernels need it."""
    if not func.is_view:
        included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        with torch._C._ForceDispatchKeyGuard(included, excluded - LAZY_VALUES):
            return run(func, args, kwargs)
    if not torch.is_inference_mode_enabled() or args[0].is_inference():
        return run(func, args, kwargs)
    # A view shares its base's version counter, which a tensor made in inference mode cannot hold. torch links the
    # two on the way out, or for a composite leaves that to the operators inside.
    with torch.inference_mode(False), torch.no_grad(), linking_views(not has_kernel(func, "ADInplaceOrView")):
        return run(func, args, kwargs)


def is_observed() -> bool:
    """Whether a mode, tracer or profiler needs to see operators go through the dispatcher."""
    has_mode = torch._C._len_torch_dispatch_stack() > 0
    return has_mode or torch._C._is_tracing() or torch.autograd.profiler._is_profiler_enabled


def without_modes() -> AbstractContextManager[None]:
    """Hides calls from every mode, such as a counter of operations or a selective checkpoint."""
    return _without_any_mode() if torch._C._len_torch_dispatch_stack() else torch._C.DisableTorchFunction()


@contextmanager
def _without_any_mode() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class EagerDispatchMode(TorchDispatchMode):
    """A mode that never runs under Dynamo. Any other has torch import it at the first operator, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def local_tensor(tensor: Tensor) -> Any:
    """A DTensor's own shard, and not the view that `to_local` makes; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def put_parameter(module: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Any tensor, such as one with a history. Unlike `parameters_of`, it can be compiled."""
    module._parameters[name] = tensor  # type: ignore[assignment]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def checkpoint_offset(tensor: Tensor) -> Any:
    """Where in its file lies the storage of a tensor that `torch.load` put on the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def compile_with_mode(function: Callable[..., Any], *args: Any) -> Any:
    """Under Dynamo, calls a function that enters a `TorchFunctionMode`."""
    _show_grouped_mm_to_modes()
    # Inside a checkpoint, the compiler takes entering a mode for a side effect, though leaving it undoes that.
    return allowing_side_effects(function, *args)


def allowing_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Under Dynamo, lets a function change objects from outside the checkpoint or backward pass that it runs in."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as allowing

    return allowing(function, *args)


def prepare_compiler_for_modes() -> None:
    """For a mode that is entered outside compiled code. Until the compiler is imported, there can be none."""
    if "torch._dynamo" in sys.modules:
        _show_grouped_mm_to_modes()


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(index: int) -> int:
    # The public call builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(index)


def reserved_processors() -> int:
    """torch's SM carve-out: how many processors a product leaves free, so that communication can overlap it."""
    return torch._C._get_sm_carveout_experimental() or 0


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler: it is run rather than traced."""
    function._dynamo_marked_constant = True
    return function


@constant_when_compiled
def _show_grouped_mm_to_modes() -> None:
    """torch.compile offers a mode only the functions on its list, which lacks this one. Eager mode offers it."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().add(grouped_mm)


def _translator() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@constant_when_compiled
def current_trace() -> str:
    """Under Dynamo, a name that changes at each graph break."""
    return str(torch._guards.CompileContext.current_compile_id())


@constant_when_compiled
def traced_autograd_pass() -> str:
    """Which pass of an `autograd.Function` Dynamo is tracing, if any. It traces the backward one within the other."""
    depth = sum(tracer.source_target == "autograd.Function" for tracer in _translator().output.tracers)
    return ("", "forward", "backward")[min(depth, 2)]


def traced_source(tensor: Tensor) -> tuple[str, Any]:
    """Under Dynamo, the name of the call that made a tensor, and its first argument; or "" for an input."""
    from torch._dynamo.comptime import comptime

    name = source = ""
    comptime(_set_name_and_source)
    return name, source


def _set_name_and_source(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    node = context.get_local("tensor").as_proxy().node
    if not node.args or not isinstance(node.args[0], torch.fx.Node):
        return
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    value = node.args[0].meta.get("example_value")  # Unlike the node, it is the same inside a subgraph.
    for variable in frame.output.side_effects.id_to_variable.values():
        # A view that a subgraph has kept to itself has an `as_proxy` that raises.
        if not issubclass(type(variable), TensorVariable) or "as_proxy" in vars(variable):
            continue
        if variable.proxy.node is node:
            return
        if variable.proxy.node.meta.get("example_value") is value:
            frame.symbolic_locals.update(name=ConstantVariable.create(name.removeprefix("prim_")), source=variable)
            return


def is_used_in_trace(tensor: Tensor) -> bool:
    """Under Dynamo, whether any call has taken the tensor."""
    from torch._dynamo.comptime import comptime

    is_used = False
    comptime(_set_is_used)
    return is_used


def _set_is_used(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    users = context.get_local("tensor").as_proxy().node.users
    frame.symbolic_locals["is_used"] = ConstantVariable.create(any(user.target is not torch.positive for user in users))


def is_in_autograd_function() -> bool:
    """Whether the forward of one is running. Unlike `no_grad`, that turns forward-mode derivatives off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_of_node(node: Any) -> type | None:
    """The `autograd.Function` whose backward it runs."""
    return getattr(node, "_forward_cls", None)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def current_checkpoint() -> Any:
    """The innermost non-reentrant checkpoint that is recording. Its `recompute_fn` runs its part again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")].cell_contents  # type: ignore[index]


# The method by which `nn.DataParallel` copies a module.
REPLICATE = "_replicate_for_data_parallel"
# The attribute in which `Module.compile` leaves what runs in place of a module. Copies and pickles leave it out.
CALL_SLOT = "_compiled_call_impl"


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The module's hooks and `forward`, whatever its CALL_SLOT holds."""
    return module._call_impl(*args, **kwargs)


def module_like(module: Any, attributes: dict[str, Any], parameters: Any, buffers: Any, children: Any) -> Any:
    """Another module of its class, with these contents and no hooks."""
    other = object.__new__(type(module))
    vars(other).update(attributes, _parameters=parameters, _buffers=buffers, _modules=children)
    vars(other).update({"_forward_hooks": {}, "_forward_pre_hooks": {}, CALL_SLOT: None})
    return other


def is_call_intercepted() -> bool:
    """Whether autocast, a mode, a transform, a tracer or a hook on all modules would act on a module's operators."""
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.nn.modules.module._global_forward_hooks
        or torch.nn.modules.module._global_forward_pre_hooks
    )


def is_compiling_for_inference() -> bool:
    """Whether the traced graph will never be asked for a gradient. An exported one may be, until it is built."""
    if not torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    inductor = sys.modules.get("torch._inductor.virtualized")
    return not torch.compiler.is_exporting() or (inductor is not None and inductor.V.aot_compilation is True)


def library_handle(library: Any) -> int:
    """What `dlopen` gave for a `ctypes.CDLL`, such as torch's own."""
    return library._handle


def traced_graph(function: Any, inputs: list[torch.Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*inputs)


def compile_package(program: Any, path: str, options: dict[str, Any]) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def load_package(path: str) -> Any:
    """A function from a list of tensors, which it empties, to another. The public loader imports the compiler."""
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1).boxed_run


def is_gradient_due(ctx: Any, place: int) -> bool:
    """Whether this backward pass uses the gradient of a Function's tensor argument, counting tensors only.

    `needs_input_grad` is settled in the forward pass, and so ignores the `inputs` of `backward` and `grad`.
    """
    if torch.compiler.is_compiling():
        return True
    node = ctx.next_functions[place][0]
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for a leaf that `grad` was asked for.
        return True


def dispatch_modes() -> list[Any]:
    """Those that are open, with the ones that fake and trace."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def is_stand_in_mode(mode: Any) -> bool:
    """Whether it fakes, traces or functionalizes."""
    return hasattr(mode, "_mode_key")


def is_selective_checkpoint(mode: Any) -> bool:
    return any(cls.__name__ in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode") for cls in type(mode).__mro__)


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_hooks_on_all_modules() -> bool:
    hooks = torch.nn.modules.module
    has_forward_hooks = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(has_forward_hooks or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


class FsdpParameter(NamedTuple):
    """What FSDP2 knows of a parameter that it shards."""

    module: torch.nn.Module
    name: str
    shard_shape: torch.Size  # With the padding that makes it the same on every rank.
    group: Any
    is_plainly_sharded: bool  # Along its first dimension, and always over the same two or more ranks.
    is_distributed: bool  # It was a DTensor already.
    is_shared: bool
    is_offloaded: bool


def _fsdp_parameter(sharded: Any) -> FsdpParameter:
    place = sharded._module_info
    ranks = getattr(sharded.mesh_info, "shard_mesh_size", 1)
    ranks_after_forward = getattr(sharded.post_forward_mesh_info, "shard_mesh_size", ranks)
    return FsdpParameter(
        place.module,
        place.param_name,
        sharded.padded_sharded_param_size,
        getattr(sharded.mesh_info, "shard_process_group", None),
        sharded.fsdp_placement.dim == 0 and ranks == ranks_after_forward > 1,
        sharded.is_dtensor,
        bool(place.shared_modules),
        sharded.offload_to_cpu,
    )


@cache
def extend_fsdp(choose: Callable[[FsdpParameter], Any]) -> None:
    """Gives FSDP2 the all-gather extension, with a `before` and an `after`, that `choose` has for a parameter.

    It looks for one on the shard, as a tensor subclass would bring. Here it is on a padded alias that only it sees.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    class Extended(FSDPParam):
        extension: Any
        form: Any = None

        @property
        def _sharded_local_tensor(self) -> Tensor:
            shard = self._sharded_param_data.detach().view(self.padded_sharded_param_size)
            alias = shard.detach()
            vars(alias)["fsdp_pre_all_gather"] = partial(self._before, shard)
            vars(alias)["fsdp_post_all_gather"] = self.extension.after
            return alias

        def _before(self, shard: Tensor, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
            parts, form = self.extension.before(shard, policy.param_dtype or shard.dtype)
            if form != self.form:
                self.all_gather_outputs = []  # It would size them only once.
            self.form = form
            return parts, form

    def init_extensions(self: Any) -> None:
        is_free = type(self) is FSDPParam and not hasattr(self._sharded_local_tensor, "fsdp_pre_all_gather")
        if is_free and not getattr(self, "all_gather_outputs", ()) and (extension := choose(_fsdp_parameter(self))):
            self.__class__ = Extended
            self.extension = extension
        original(self)

    original = FSDPParam._init_extensions
    FSDPParam._init_extensions = init_extensions  # type: ignore[method-assign]
