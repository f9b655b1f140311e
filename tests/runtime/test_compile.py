"""`mxtensor.compile`. Most tests run the exported step as it is, since building one takes half a minute."""

import copy

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor import _compat
from mxtensor._runtime import compile as compilation
from mxtensor._runtime import programs
from tests.runtime.support import decoder, needs_core, operator_counts, our_python_calls
from tests.runtime.test_fusion import FAMILIES, MORE_FAMILIES
from tests.support.numerics import assert_equal, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = [needs_core, pytest.mark.filterwarnings("error:.*decodes uncompiled")]


class Builds:
    """Counts the compilations, and the steps that their programs ran."""

    def __init__(self):
        self.count = 0
        self.steps = 0

    def counted(self, program):
        def run(tensors):
            self.steps += 1
            return program(tensors)

        return run


@pytest.fixture
def builds(monkeypatch, tmp_path):
    builds = Builds()
    compile_package, load_package = _compat.compile_package, _compat.load_package

    def counted_build(*arguments):
        builds.count += 1
        compile_package(*arguments)

    monkeypatch.setenv("MXTENSOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_loaded", {})
    monkeypatch.setattr(_compat, "compile_package", counted_build)
    monkeypatch.setattr(_compat, "load_package", lambda path: builds.counted(load_package(path)))
    return builds


@pytest.fixture
def exports(builds, monkeypatch):
    modules = []

    def keep(exported, path, options):
        builds.count += 1
        modules.append(exported.module(check_guards=False))
        with open(path, "w") as file:
            file.write(str(len(modules) - 1))

    def load(path):
        with open(path) as file:
            module = modules[int(file.read())]
        return builds.counted(lambda tensors: [module(*tensors)])

    monkeypatch.setattr(_compat, "compile_package", keep)
    monkeypatch.setattr(_compat, "load_package", load)
    return builds


def generate(model, batch=1, prompt=5, tokens=4, padding=0, **options):
    torch.manual_seed(1)
    ids = torch.randint(3, 128, (batch, prompt))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "output_logits": True}
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)


def assert_generates_alike(compiled, model, **options):
    found, expected = generate(compiled, **options), generate(model, **options)
    assert_equal(found.sequences, expected.sequences)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 2e-5


WAYS_TO_GENERATE = [
    {},
    {"batch": 3, "prompt": 7, "padding": 2},
    {"prompt": 1, "tokens": 70},  # More than a room first holds.
    {"batch": 2, "do_sample": True, "temperature": 0.7, "top_k": 5},
    {"num_beams": 2},
]


def test_one_compilation_serves_every_layer_length_batch_and_later_run(builds, monkeypatch):
    model = decoder("granitemoe", sliding_window=None, residual_multiplier=0.5)
    compiled = copy.deepcopy(model)
    assert mx.compile(compiled) is compiled
    for options in WAYS_TO_GENERATE:
        assert_generates_alike(compiled, model, **options)
    assert (builds.count, builds.steps) == (1, 2 * (4 * 3 + 69))

    monkeypatch.setattr(programs, "_loaded", {})
    assert_generates_alike(copy.deepcopy(compiled), model)
    assert (builds.count, builds.steps) == (1, 2 * (5 * 3 + 69))

    step = compiled.model.layers[0]._mxtensor_fusion.found
    cache = generate(compiled)[step.cache_argument]
    run = step.runs[cache.layers[0]]
    program, given = run.program, []
    run.program = lambda tensors: given.append(list(tensors)) or program(tensors)
    with torch.no_grad():
        compiled(torch.tensor([[3]]), **{step.cache_argument: cache}, use_cache=True)
        with our_python_calls() as calls:
            program(given[0])
    assert given and calls == []
    with mx.use_backends("reference"), our_python_calls() as calls:
        assert_generates_alike(compiled, model)
    assert "for_the_core" in calls


QUICK = ["mistral", "gpt2"]
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in FAMILIES | MORE_FAMILIES if kind not in QUICK]


@pytest.mark.parametrize("kind", QUICK + SLOW)
def test_a_family_decodes_alike(kind, exports):
    model = decoder(kind, sliding_window=6)
    compiled = mx.compile(copy.deepcopy(model))
    assert_generates_alike(compiled, model, tokens=70)
    assert_generates_alike(compiled, model, batch=3, padding=2)
    assert exports.steps == 2 * (69 + 3) and exports.count <= 2


def test_layers_that_differ_do_not_share_a_program(exports):
    model = decoder("llama")
    model.model.layers[1].self_attn.scaling = 1.0
    assert_generates_alike(mx.compile(copy.deepcopy(model)), model)
    assert exports.count == 2


def test_changes_after_compiling_take_effect(exports):
    model = decoder("llama")
    compiled = mx.compile(copy.deepcopy(model))
    generate(compiled)
    new = torch.randn(64, 96)
    for each in (model, compiled):
        each.model.layers[0].mlp.down_proj.weight.copy_(new)
        each.model.layers[1].mlp.down_proj.weight = nn.Parameter(mx.quantize(new, "mxfp4"), False)
    assert_generates_alike(compiled, model)
    assert exports.count == 1

    seen, steps = [], exports.steps
    with compiled.model.layers[0].mlp.up_proj.register_forward_hook(lambda *arguments: seen.append(1)):
        assert_generates_alike(compiled, model)
    assert (len(seen), exports.steps - steps) == (4, 3)

    for each in (model, compiled):
        each.model.layers[0].mlp.act_fn = nn.Tanh().eval()
    assert_generates_alike(compiled, model)
    assert len(generate(compiled, output_hidden_states=True).hidden_states[-1]) == 3


def test_a_run_lasts_until_its_layer_is_edited(exports):
    model = decoder("llama")
    compiled = mx.compile(copy.deepcopy(model))
    step, new = compiled.model.layers[0]._mxtensor_fusion, mx.quantize(torch.randn(64, 96), "mxfp4")
    runs = []

    def editing(each):
        def edit(ids, scores):
            runs.extend(step.found.runs.values() if each is compiled and step.found else ())
            if ids.shape[1] == 8:
                each.model.layers[0].mlp.down_proj.weight = nn.Parameter(new, False)
            return scores

        return generate(each, tokens=7, logits_processor=[edit])

    assert relative_error(torch.stack(editing(compiled).logits), torch.stack(editing(model).logits)) < 2e-5
    assert [runs.index(run) for run in runs] == [0, 0, 0, 3, 3, 3]


def test_a_cache_can_be_cut_copied_and_continued(exports):
    model = decoder("llama")
    results = []
    for each in (model, mx.compile(copy.deepcopy(model))):
        name = "cache" if "cache" in generate(each) else "past_key_values"
        cache = generate(each)[name]
        held = cache.layers[0].keys
        kept = held.clone()
        fork = copy.deepcopy(cache)
        cache.crop(-2)
        with torch.no_grad():
            steps = [(cache, [[5]]), (fork, [[6]]), (cache, [[7, 8]]), (cache, [[9]])]
            results.append(torch.cat([each(torch.tensor(ids), **{name: c}).logits for c, ids in steps], 1))
        assert_equal(held, kept)
    assert relative_error(*results) < 2e-5


def test_a_layer_that_cannot_be_compiled_says_so_and_runs(exports):
    class Mine(nn.Module):
        def forward(self, x):
            return x.tanh()

    model = decoder("llama")
    model.model.layers[0].mlp.act_fn = Mine().eval()
    compiled = mx.compile(copy.deepcopy(model))
    with pytest.warns(RuntimeWarning, match="LlamaDecoderLayer decodes uncompiled: it holds a Mine"):
        assert_generates_alike(compiled, model)
    assert exports.steps == 3


def test_what_cannot_generate_is_refused():
    with pytest.raises(TypeError, match="not a Linear; for any other module use torch"):
        mx.compile(nn.Linear(4, 4))


@pytest.mark.slow
def test_the_settings_for_a_gpu_compile_on_the_cpu():
    model = decoder("mixtral", sliding_window=None)
    compiled = copy.deepcopy(model)
    compilation.use_cuda_graphs(compiled)
    config = compiled.generation_config.compile_config
    config.backend, config.mode, config._compile_all_devices = "aot_eager", None, True
    with operator_counts() as counts:
        assert_generates_alike(compiled, model, batch=2)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_generates_alike(compiled, model, batch=2, prompt=3, tokens=5, do_sample=True)
    assert counts["frozen_product"] and not counts["dequantize"]


@pytest.mark.parametrize("gradients", [True, False])
def test_an_exported_program_keeps_its_gradient(gradients):
    layer, x = nn.Linear(64, 32), torch.randn(3, 64, requires_grad=True)
    mx.convert(layer, "nvfp4")
    with torch.set_grad_enabled(gradients):
        program = torch.export.export(layer, (x.detach(),)).run_decompositions()
    assert "mxtensor" in str(program.graph)
    assert_equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (program.module(), layer)))


@pytest.mark.slow
def test_inductor_and_aot_inductor_call_a_product_without_python(tmp_path):
    layer, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU()), torch.randn(3, 64)
    mx.convert(layer, "nvfp4")
    with torch.no_grad():
        expected = layer(x)
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(layer, (x,)), package_path=str(tmp_path / "layer.pt2")
        )
        loaded = torch._inductor.aoti_load_package(path)
        with our_python_calls() as calls:
            assert_equal(loaded(x), expected)
        assert calls == []
        compiled = torch.compile(layer, options={"cpp_wrapper": True})
        compiled(x)
        with our_python_calls() as calls:
            assert_equal(compiled(x), expected)
    assert set(calls) <= {"__torch_function__", "__tensor_flatten__", "<listcomp>"}  # torch's guards ask these.
