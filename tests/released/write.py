"""Writes the fixtures beside it. README.md says with what; a fixture that exists is never written again."""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from tests.support.models import tiny_model
from tests.support.numerics import FORMATS, varied

OPERATORS = "product quantize dequantize row_maxima dual_cast outer_product plain_grouped_product global_scale_for"


def perceptron():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16))


class Exported(nn.Module):
    """Its program has a lookup, a dense and a grouped product, and a product of training's."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 64)
        self.up = nn.Linear(64, 32)
        self.experts = nn.Parameter(torch.randn(2, 16, 32))
        self.trained = nn.Linear(64, 16)

    def forward(self, x, ids, offsets):
        hidden = self.up(x + self.embed(ids))
        routed = F.grouped_mm(hidden, self.experts.transpose(-2, -1), offs=offsets)
        return routed, self.trained(x)


def program(path):
    model = Exported()
    mx.convert(model, {"up": "mxfp4", "*": "nvfp4"}, include="*", exclude="trained")
    mx.training.convert(model, "nvfp4", include="trained")
    model.requires_grad_(False)
    inputs = varied(7, 64), torch.randint(10, (7,)), torch.tensor([2, 7], dtype=torch.int32)
    rows = torch.export.Dim("rows", min=2)
    exported = torch.export.export(model, inputs, dynamic_shapes=({0: rows}, {0: rows}, None))
    exported = exported.run_decompositions()
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, path)
    inputs = varied(5, 64), torch.randint(10, (5,)), torch.tensor([4, 5], dtype=torch.int32)
    torch.save({"inputs": inputs, "outputs": model(*inputs)}, path.with_name("program-results.pt"))


def schemas(path):
    import mxtensor.training  # noqa: F401

    path.write_text("".join(f"{getattr(torch.ops.mxtensor, name).default._schema}\n" for name in OPERATORS.split()))


def tensors(path):
    stored = {format: mx.quantize(varied(3, 43), format) for format in FORMATS}
    stored["columns"] = mx.quantize(varied(40, 3, dtype=torch.bfloat16), "mxfp4", 0, "floor")
    stored["view"] = mx.quantize(varied(2, 3, 48), "nvfp4", global_scale="row")[1, :, 16:40].t()
    layer = nn.Linear(32, 4)
    mx.convert(layer, "nvfp4", "nvfp4", method="rtn", calibration=[varied(40, 32)])
    stored["parameter"] = layer.weight
    x = varied(3, 32)
    values = {name: q.dequantize() for name, q in stored.items()}
    torch.save({"tensors": stored, "values": values, "x": x, "product": F.linear(x, layer.weight)}, path)


def reports(path):
    stored = {
        "convert": mx.convert(perceptron(), "nvfp4", "mxfp8", exclude="2"),
        "training": mx.training.convert(perceptron(), "mxfp4", exclude="2"),
    }
    with TemporaryDirectory() as folder:
        tiny_model("llama").save_pretrained(f"{folder}/dense")
        stored["checkpoint"] = mx.quantize_checkpoint(f"{folder}/dense", f"{folder}/packed", "nvfp4")
    stored["checkpoint"].target = "packed"
    formats = [mx.Format.named(name) for name in FORMATS]
    torch.save({"reports": stored, "summary": stored["checkpoint"].to_dict(), "formats": formats}, path)


def _loaded(model, path, x, empty=None):
    mx.convert(model, "nvfp4")
    with TemporaryDirectory() as folder, chdir(folder):
        mx.save(model, "packed", "mxtensor")
        model = mx.load("packed", model=empty)
    values = {name: (weight + 0).detach() for name, weight in model.state_dict().items()}
    out = model(x)
    torch.save({"model": model, "values": values, "x": x, "out": getattr(out, "logits", out).detach()}, path)


def loaded_module(path):
    _loaded(perceptron(), path, varied(3, 64), perceptron())


def loaded_llama(path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.1, tie_word_embeddings=True, **sizes)
    _loaded(transformers.LlamaForCausalLM(config), path, torch.randint(16, (1, 5)))


def training_model(path):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    mx.training.convert(model, mx.training.Recipe("mxfp8", gradient_format="mxfp8_e5m2"), include="0")
    mx.training.convert(model, mx.training.Recipe("nvfp4", quantization_aware=True), include="2")
    x = varied(8, 32)
    out = model(x)
    gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    torch.save({"model": model, "x": x, "out": out.detach(), "gradients": gradients}, path)


def records(path):
    """What else a public call returns, and the public classes and functions themselves."""
    x = varied(2, 32)
    nvfp4 = mx.Format.named("nvfp4")
    members = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (mx, mx.training)
        for name in module.__all__
        if name != "training"
    }
    with mx.use_backends("reference"):
        explanation = mx.explain(x, mx.quantize(x, nvfp4))
    stored = {
        "members": members | {"mxtensor.BlockScaledTensor": mx.MXTensor.__base__},
        "explanation": explanation,
        "element": nvfp4.element,
        "scale": nvfp4.scale,
        "x": x,
        "dispatched": mx.training.dispatch(x, torch.tensor([1, 0]), 2),
    }
    torch.save(stored, path)


def configs(path):
    from mxtensor.integrations import torchao, transformers

    stored = {
        "torchao": torchao.MXTensorConfig("mxfp4", "mxfp8", "floor"),
        "transformers": transformers.MXTensorConfig(mx.Format.named("mxfp4"), exclude="*.up_proj", method="search"),
    }
    torch.save(stored, path)


WRITERS = {
    "records.pt": records,
    "configs.pt": configs,
    "program.pt2": program,
    "schemas.txt": schemas,
    "tensors.pt": tensors,
    "reports.pt": reports,
    "loaded-module.pt": loaded_module,
    "loaded-llama.pt": loaded_llama,
    "training-model.pt": training_model,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if not (target := Path(__file__).parent / name).exists():
            torch.manual_seed(0)
            WRITERS[name](target)
