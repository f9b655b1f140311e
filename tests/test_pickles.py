"""New pickles name no private module, and every path that a release's pickles name still leads to its object."""

import copy
import inspect
import io
import pickle
import pickletools
import pkgutil
import subprocess
import sys
import typing
import zipfile

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._formats import FORMATS
from mxtensor._pickles import RELEASED_PATHS
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, varied
from tests.support.public import members, returned_values

MEMBERS = members(mx) | members(mx.training)
CLASSES = {name: value for name, value in MEMBERS.items() if inspect.isclass(value)}
FUNCTIONS = {name: value for name, value in MEMBERS.items() if inspect.isfunction(value)}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def private_modules(value):
    with zipfile.ZipFile(saved(value)) as archive:
        pickles = [archive.read("archive/data.pkl"), pickle.dumps(value, pickle.HIGHEST_PROTOCOL)]
    words = {word for data in pickles for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    return {word for word in words if word.startswith("mxtensor.") and "._" in word.split()[0]}


def test_a_private_class_would_be_noticed():
    assert private_modules(mx.quantize(varied(2, 32), "mxfp4")._spec)


def test_what_public_calls_return(tmp_path):
    for value in returned_values(tmp_path):
        assert not private_modules(value), value
        for twin in torch.load(saved(value), weights_only=True), pickle.loads(pickle.dumps(value)), copy.copy(value):
            assert type(twin) is type(value) and repr(twin) == repr(value)


@pytest.mark.parametrize("format", FORMATS)
def test_formats_tensors_and_parameters(format):
    q = mx.quantize(varied(4, 64), format)
    values = [q.format, q, q.t(), q[:, ::2], nn.Parameter(q, requires_grad=False)]
    assert not private_modules(values)
    loaded = torch.load(saved(values), weights_only=True)
    assert loaded[0] is q.format
    for twin, value in zip(loaded[1:], values[1:], strict=True):
        assert_equal(twin + 0, value + 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    function = FUNCTIONS[name]
    assert not private_modules(function)
    assert pickle.loads(pickle.dumps(function)) is function
    assert f"def {function.__name__}(" in inspect.getsource(function)


@pytest.mark.parametrize("name", CLASSES)
def test_classes_keep_their_source_and_hints(name):
    cls = CLASSES[name]
    assert f"class {cls.__name__}" in inspect.getsource(cls)
    if not issubclass(cls, torch.Tensor):
        assert typing.get_type_hints(cls)


def test_a_model_converted_for_training():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("q_proj", "k_proj", "v_proj")})
    mx.training.convert(model, mx.training.Recipe("nvfp4", quantization_aware=True))  # Its layers refer to each other.
    assert not private_modules(model)
    twin = torch.load(saved(model), weights_only=False)
    x = varied(4, 32)
    assert_equal(twin.k_proj(x), model.k_proj(x))
    assert len(mx.training.undo(twin)) == 3
    assert not torch.equal(twin.k_proj(x), model.k_proj(x))


def test_loaded_models_and_configs(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torchao")
    from mxtensor.integrations import torchao
    from mxtensor.integrations.transformers import MXTensorConfig

    tiny_model("llama").save_pretrained(tmp_path / "dense")
    config = MXTensorConfig(mx.Format.named("nvfp4"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    mx.save(model, tmp_path / "packed")
    assert not private_modules([config, model, mx.load(tmp_path / "packed"), torchao.MXTensorConfig()])


class Tuned(mx.training.Recipe):
    pass


def test_a_subclass_keeps_its_own_name():
    assert type(pickle.loads(pickle.dumps(Tuned("mxfp4")))) is Tuned


@pytest.mark.parametrize("name", ["save", "MXTensor", "training.Later", "Format.named", "_typing.Any"])
def test_a_file_can_restore_only_records(name):
    class Stored:
        def __reduce__(self):
            return mx._restore, (name,)

    with pytest.raises(ValueError, match="upgrade mxtensor"):
        torch.load(saved(Stored()), weights_only=True)


RELEASED = {f"{package}.{path}": name for package, paths in RELEASED_PATHS.items() for path, name in paths.items()}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_path_leads_to_its_public_name(path):
    reference = "c{}\n{}\n.".format(*path.rsplit(".", 1))
    assert pickle.loads(reference.encode()) is pkgutil.resolve_name(f"mxtensor.{RELEASED[path]}")


def test_pickles_load_in_a_process_that_has_imported_nothing_of_ours(tmp_path):
    torch.save(mx.training.Recipe("mxfp4"), tmp_path / "recipe.pt")
    program = f"""
import pickle, sys, torch
assert pickle.loads(b"cmxtensor._inference.report\\nReport\\n.") is sys.modules["mxtensor"].Report
assert "mxtensor.training" not in sys.modules
assert torch.load({str(tmp_path / "recipe.pt")!r}, weights_only=True).format == "mxfp4"
assert pickle.loads(b"cmxtensor._checkpoint.report\\nLayer\\n.")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
