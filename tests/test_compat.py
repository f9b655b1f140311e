"""torch's private names: all are in `_compat`, and each still does what the package needs."""

import ast
import copy
import io
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from mxtensor import _compat

PACKAGE = Path(_compat.__file__).parent
aten = torch.ops.aten


def is_private(name):
    return re.match("_[^_]", name) is not None


# Those that can be read from one of torch's objects, where the code does not show whose they are.
OBJECTS = torch.ones(1), nn.Linear(1, 1), aten.add.Tensor, torch.UntypedStorage()
ATTRIBUTES = {*filter(is_private, (name for each in OBJECTS for name in dir(each))), "_local_tensor", "_orig_mod"}


def private_names(source):
    tree, from_torch = ast.parse(source), {"aten"}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                yield from filter(is_private, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = re.fullmatch(r"(\w+)(\.\w+)*", ast.unparse(node.value))
            if node.attr in ATTRIBUTES or (owner and owner[1] in from_torch):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in ATTRIBUTES:
            yield node.value


def test_no_other_module_names_one():
    found = {str(path.relative_to(PACKAGE)): set(private_names(path.read_text())) for path in PACKAGE.rglob("*.py")}
    assert found.pop("_compat.py")
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C._new_name()",
        "import torch.nn.functional as F; F._new_name",
        "from torch import Tensor; Tensor._new_name",
        "def f():\n    from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "aten._new_name.default",
        "module._forward_hooks",
        "getattr(tensor, '_version')",
    ],
)
def test_each_way_to_name_one_is_seen(source):
    assert list(private_names(source))


class Inner(torch.Tensor):
    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


class Recording(_compat.EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return _compat.in_dispatch(lambda func, args, kwargs: func(*args, **kwargs), func, args, kwargs or {})


def test_tensors_and_modules():
    x, layer = torch.ones(2), nn.BatchNorm1d(2)
    assert _compat.is_alias_of(x, x[1:]) and not _compat.is_alias_of(x, x.clone())
    assert _compat.has_storage(x) and not _compat.has_storage(x.to_sparse())
    assert _compat.version_of(x.add_(1)) == 1
    assert _compat.takes_data_of(x, x) and _compat.run_composite(_compat.aten_takes_data_of, x, x)
    assert type(_compat.make_subclass(nn.Parameter, x)) is nn.Parameter
    wrapper = _compat.make_wrapper_subclass(Inner, (2,))
    with _compat.without_subclass_functions(), pytest.raises(LookupError, match="neg"):
        wrapper.neg()
    _compat.forbid_data_ptr(wrapper)
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()
    assert _compat.parameters_of(layer)["weight"] is layer.weight and "running_var" in _compat.buffers_of(layer)
    assert _compat.children_of(nn.Sequential(layer)) == {"0": layer}
    assert _compat.uncompiled(torch.compile(layer, backend="eager")) is layer is _compat.uncompiled(layer)
    assert _compat.tree_leaves(_compat.tree_map_only(int, str, {"a": (1, x)})) == ["1", x]
    torch.save(x, file := io.BytesIO())
    offset = _compat.checkpoint_offset(torch.load(io.BytesIO(file.getvalue()), map_location="meta"))
    assert file.getvalue()[offset : offset + 8] == x.numpy().tobytes()


def test_what_watches_a_call():
    def state():
        transformed = _compat.has_functorch_transforms()
        return _compat.is_observed(), _compat.is_any_autocast_enabled(), _compat.forward_ad_level() >= 0, transformed

    states = [state()]
    for context in (Recording(), torch.profiler.profile(), torch.autocast("cpu"), forward_ad.dual_level()):
        with context:
            states.append(state())
    torch.vmap(lambda x: states.append(state()) or x)(torch.ones(1))
    assert [each.index(True) if any(each) else None for each in states] == [None, 0, 0, 1, 2, 3]


def test_hiding_from_modes_and_telling_a_backward_pass():
    x = torch.ones(1, requires_grad=True)
    with Recording() as mode, torch.device("meta"), _compat.without_modes():
        assert torch.ones(1).is_cpu
    assert not mode.seen
    states = [_compat.is_in_backward()]
    x.register_hook(lambda grad: states.append(_compat.is_in_backward()))
    x.neg().backward()
    assert states == [False, True]


def test_what_stands_in_for_a_module():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    layer.register_forward_hook(lambda module, inputs, out: "hooked")
    layer.register_forward_pre_hook(lambda module, inputs: None)
    assert len(_compat.hooks_of(layer)) == len(_compat.pre_hooks_of(layer)) == 1
    vars(layer)[_compat.CALL_SLOT] = lambda x: "replaced"
    assert (layer(x), _compat.call_module(layer, x), copy.copy(layer)(x)) == ("replaced", "hooked", "hooked")
    assert _compat.module_like(layer, vars(layer), {"weight": 3 * x[None], "bias": x}, {}, {})(x) == 4
    assert "aten.neg" in _compat.traced_graph(lambda x: -x, [x]).code

    assert not _compat.is_call_intercepted()
    hooks = nn.modules.module.register_module_forward_hook, nn.modules.module.register_module_forward_pre_hook
    contexts = Recording, forward_ad.dual_level, partial(torch.autocast, "cpu"), partial(torch.device, "cpu")
    for context in (*contexts, *(partial(register, print) for register in hooks)):
        with context():
            assert _compat.is_call_intercepted()


def test_operators():
    x = torch.ones(16, 16, dtype=torch.bfloat16)
    assert isinstance(_compat.aten_pin_memory, _compat.OpOverload)
    assert _compat.schema_of(aten.add_.Tensor).is_mutable
    assert _compat.has_kernel(aten.linear.default, "CompositeImplicitAutograd")
    with Recording() as mode:
        _compat.grouped_mm(x[None], x[None].mT).float()
        _compat.decompose(aten.matmul.default, (x[None], x), {})
    assert {_compat.aten_grouped_mm, _compat.aten_to_copy, _compat.aten_unsafe_view} <= set(mode.seen)
    codes, one = x.to(torch.float8_e4m3fn), torch.ones(())
    assert (_compat.scaled_mm(codes, codes.T, one, one, out_dtype=torch.float32) == 16).all()
    assert callable(_compat.scaled_grouped_mm)


def test_names_of_cards_and_of_sharding():
    torch._C._set_sm_carveout_experimental(12)
    try:
        assert _compat.reserved_processors() == 12
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert _compat.reserved_processors() == 0
    if torch.version.cuda:
        assert callable(torch._C._cuda_getDevice) and callable(torch._C._cuda_getCurrentRawStream)
    if torch.distributed.is_available():
        from torch.distributed.tensor import DTensor

        assert "_local_tensor" in DTensor.__slots__
        assert callable(_compat.functional_collectives.all_gather_into_tensor)


def test_names_of_the_compiler():
    @_compat.constant_when_compiled
    def untraceable():
        return len(Path(__file__).name)

    def function(x):
        return _compat.compile_with_mode(torch.add, x, untraceable())

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(())) == len("test_compat.py")
