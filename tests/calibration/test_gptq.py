"""`convert` with calibration, on whole models."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor._quantization.calibration import gptq, segment
from mxtensor._quantization.calibration.running import Call, evaluating
from mxtensor._quantization.calibration.store import Store
from mxtensor._quantization.calibration.tracing import find_structure
from mxtensor._quantization.plan import Request, plan
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, assert_same_bytes, exact, is_packed, relative_error


def tokens(batches=4, length=64, vocabulary=16):
    """A small vocabulary keeps the inputs correlated, as real text does."""
    return [torch.randint(vocabulary, (2, length)) for _ in range(batches)]


def starting_alike(batches):
    """With one first token, as under a chat template, calibration adds no openers to them."""
    return [batch.index_fill(1, torch.tensor(0), 1) for batch in batches]


def converted(model, *arguments, **options):
    model = copy.deepcopy(model)
    return model, mx.convert(model, *arguments, **options)


@torch.no_grad()
def error_of(model, original, x):
    actual, expected = model(x), original(x)
    return relative_error(getattr(actual, "logits", actual), getattr(expected, "logits", expected))


def assert_same_weights(actual, expected):
    for a, b in zip(actual.parameters(), expected.parameters(), strict=True):
        assert is_packed(a) == is_packed(b)
        assert_same_bytes(a, b) if is_packed(a) else assert_equal(a, b)


def mlp():
    return nn.Sequential(nn.Linear(70, 96), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(96, 40)).eval()


def low_rank(batches, width=70):
    basis = torch.randn(8, width)
    return [torch.randn(128, 8) @ basis + 0.05 * torch.randn(128, width) for _ in range(batches)]


@pytest.mark.parametrize(
    "kind, options",
    [
        ("llama", {}),
        ("llama", {"dtype": torch.bfloat16}),
        ("gpt2", {}),
        ("bert", {}),
        *(("mixtral", {"experts_implementation": name}) for name in ("eager", "grouped_mm", "batched_mm")),
        *(("gpt_oss", {"experts_implementation": name}) for name in ("eager", "grouped_mm")),
    ],
    ids=str,
)
def test_gptq_beats_search_on_unseen_inputs(kind, options):
    original, (unseen, *batches) = tiny_model(kind, **options), tokens(5)
    model, report = converted(original, "nvfp4", calibration=batches)
    searched, _ = converted(original, "nvfp4", method="search")
    assert {weight.method for weight in report.converted.values()} == {"gptq"}
    assert error_of(model, original, unseen) < 0.85 * error_of(searched, original, unseen)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_each_expert_learns_from_its_own_tokens(experts, monkeypatch):
    model, batches, seen = tiny_model("mixtral", experts_implementation=experts), starting_alike(tokens(2)), []
    module, routed = model.model.layers[0].mlp.experts, []
    with module.register_forward_pre_hook(lambda module, arguments: routed.append(arguments[:2])), torch.no_grad():
        for batch in batches:
            model(batch)
    monkeypatch.setattr(gptq.Gptq, "_solve", lambda self, jobs, format, statistics, fed: seen.append(statistics))
    mx.convert(model, "nvfp4", include="*.0.mlp.experts.gate_up_proj", calibration=batches)
    inputs, chosen = (torch.cat(part) for part in zip(*routed, strict=True))
    for expert in range(4):
        own = F.normalize(inputs[(chosen == expert).any(1)])
        assert seen[0].tokens[expert] == len(own)
        assert relative_error(seen[0].hessians([expert])[0].triu(1), (own.T @ own).triu(1)) < 1e-4


class Routed(nn.Module):
    """Sends tokens to the first two of three experts, kept as a stack or in a list."""

    def __init__(self, stacked):
        super().__init__()
        stack = nn.Parameter(torch.randn(3, 40, 70))
        self.experts = stack if stacked else nn.ModuleList(nn.Linear(70, 40) for _ in range(3))

    def forward(self, x):
        out = x.new_zeros(len(x), 40)
        for index, chosen in enumerate((x[:, 0] > 0, x[:, 0] <= 0)):
            expert = self.experts[index]
            out[chosen] = expert(x[chosen]) if isinstance(expert, nn.Module) else F.linear(x[chosen], expert)
        return out


@pytest.mark.parametrize("stacked", [True, False])
def test_a_starved_expert_falls_back_to_search_and_is_reported(stacked):
    original = Routed(stacked)
    model, report = converted(original, "nvfp4", "nvfp4", calibration=low_rank(2))
    searched, _ = converted(original, "nvfp4", method="search")
    actual, expected = (m.experts if stacked else [e.weight for e in m.experts] for m in (model, searched))
    assert [torch.equal(exact(a), exact(b)) for a, b in zip(actual, expected, strict=True)] == [False, False, True]
    assert list(report.notes) == ["experts" if stacked else "experts.2.weight"]
    assert ("expert 2 met fewer" if stacked else "fell back to search") in str(report)
    assert [w.method for w in report.converted.values()] == (["gptq"] if stacked else ["gptq", "gptq", "search"])
    assert_equal(actual[2]._input_scale, actual[0]._input_scale)


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp8_block"])
def test_gptq_rounds_under_float_scales_and_keeps_them(format):
    original, (unseen, *batches) = nn.Sequential(nn.Linear(300, 140, bias=False)), low_rank(5, width=300)
    original[0].weight.data *= torch.linspace(0.1, 3, 300) * torch.linspace(1, 5, 140)[:, None]
    (model, report), (nearest, _) = converted(original, format, calibration=batches), converted(original, format)
    assert report.converted["0.weight"].method == "gptq"
    assert_equal(model[0].weight.scale, nearest[0].weight.scale)
    assert error_of(model, original, unseen) < 0.5 * error_of(nearest, original, unseen)


def test_a_format_with_nothing_to_search_is_rounded_to_nearest():
    original = Routed(stacked=False)
    model, report = converted(original, "fp8", calibration=low_rank(2))
    assert [w.method for w in report.converted.values()] == ["gptq", "gptq", "rtn"]
    assert "fell back to rtn" in report.notes["experts.2.weight"]
    searched, report = converted(original, "fp8", method="search")
    assert {w.method for w in report.converted.values()} == {"rtn"}
    for weight in (model.experts[2].weight, searched.experts[2].weight):
        assert_same_bytes(weight, mx.quantize(original.experts[2].weight, "fp8"))


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("format", ["fp8", "fp8_tensor"])
def test_fp8_activations_take_a_static_scale(format, method):
    batches = low_rank(2)
    layer = converted(mlp(), format, format, method=method, calibration=batches)[0][0]
    scale = 2 * torch.cat(batches).abs().max() / 448
    assert layer.weight._input_scale.unique().item() == pytest.approx(scale.item())
    x = batches[0] * 8  # Beyond the calibrated range, so that it clips as no dynamic scale would.
    rounded = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert relative_error(rounded, x) > 0.1
    assert relative_error(layer(x), F.linear(rounded, layer.weight.dequantize(), layer.bias)) < 1e-3


def test_activations_in_tiles_stay_dynamic():
    model, report = converted(mlp(), "fp8_block", "fp8_block", calibration=low_rank(1))
    assert model[0].weight.activations == "fp8_block" and model[0].weight._input_scale is None and not report.notes
    with pytest.raises(ValueError, match="uses calibration data only for"):
        converted(mlp(), "fp8_block", "fp8_block", method="rtn", calibration=low_rank(1))


def test_each_layer_is_fed_by_the_quantized_layers_before_it():
    original, batches = mlp(), low_rank(2)
    model, _ = converted(original, "mxfp4", "nvfp4", calibration=batches)
    hidden = F.linear(torch.cat(batches), model[0].weight.dequantize(), model[0].bias).relu().max().item()
    assert hidden != pytest.approx(original[0](torch.cat(batches)).max().item(), rel=1e-4)
    assert model[3].weight._input_scale.unique().item() == pytest.approx(2 * hidden / (6 * 448), rel=1e-4)


@pytest.mark.parametrize("kind, corrected", [("llama", True), ("mixtral", False)])
def test_drift_is_made_up_for_only_where_no_token_is_routed(kind, corrected, monkeypatch):
    solve, drifts = gptq.solve, []

    def noting(weights, hessians, drift, grid):
        drifts.append(drift is not None)
        return solve(weights, hessians, drift, grid)

    monkeypatch.setattr(gptq, "solve", noting)
    converted(tiny_model(kind), "nvfp4", calibration=tokens(2))
    assert set(drifts) == {corrected}


def test_a_layer_makes_up_for_the_error_of_those_before_it():
    original, (unseen, *batches) = mlp(), low_rank(9)
    formats = {"0": "mxfp4", "3": "mxint8"}
    both, _ = converted(original, formats, calibration=batches)
    first_only, _ = converted(original, formats, exclude="3", calibration=batches)
    assert error_of(both, original, unseen) < 0.9 * error_of(first_only, original, unseen)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_shortcuts_do_not_change_the_result(kind, monkeypatch):
    """Block by block with remembered outputs, against running the whole model afresh for every stage."""
    original, batches = tiny_model(kind), tokens(2)
    with evaluating(original):
        assert (
            len(
                find_structure(original, plan(original, Request("nvfp4")).jobs, Call((batches[0],), {}), Store()).blocks
            )
            == 2
        )
    quick, _ = converted(original, "nvfp4", calibration=batches)
    monkeypatch.setattr("mxtensor._quantization.calibration.tracing.likely_blocks", lambda model, jobs: [])
    monkeypatch.setattr(segment, "jobs_inside", lambda module, jobs: [])
    assert_same_weights(quick, converted(original, "nvfp4", calibration=batches)[0])


def test_a_rounded_layer_runs_once_a_batch_while_there_is_room_to_keep_its_output(monkeypatch):
    original, batches, linear, products = tiny_model("llama"), starting_alike(tokens(2)), nn.Linear.forward, []

    def counted(layer, x):
        products[-1] += is_packed(layer.weight)
        return linear(layer, x)

    monkeypatch.setattr(nn.Linear, "forward", counted)
    models, one_output = [], batches[0].numel() * original.config.intermediate_size * 4
    for room in (segment.INNER_BYTES, one_output, 0):
        monkeypatch.setattr(segment, "INNER_BYTES", room)
        products.append(0)
        models.append(converted(original, "nvfp4", calibration=batches)[0])
    # A block has seven layers. With no room, all but the last of its attention and of its MLP run twice.
    passes = len(batches) * len(original.model.layers)
    assert 7 * passes == products[0] < products[1] < products[2] == 12 * passes
    assert_same_weights(models[0], models[1])
    assert_same_weights(models[0], models[2])


class Tangled(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.stem, self.tail = wiring, nn.Linear(70, 64), nn.Linear(64, 64)
        self.layers = nn.ModuleList(Mixer() for _ in range(3))

    def forward(self, x):
        x, skip = self.stem(x), None
        for layer in [*self.layers] * (2 if self.wiring == "repeated" else 1):
            y = layer(x=x, skip=skip)
            x, skip = (x + y if self.wiring == "outer residual" else y), (y if self.wiring == "skips" else None)
        return self.tail(x)


class Mixer(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x, skip):
        x += super().forward(x if skip is None else x + skip).tanh()
        return x


@pytest.mark.parametrize("wiring", ["chain", "outer residual", "skips", "repeated"])
def test_models_whose_blocks_form_no_chain_are_run_whole(wiring, monkeypatch):
    original, (unseen, *batches) = Tangled(wiring), low_rank(4)
    with evaluating(original):
        structure = find_structure(original, plan(original, Request("nvfp4")).jobs, Call((batches[0],), {}), Store())
    assert bool(structure.blocks) == (wiring == "chain")
    model, report = converted(original, "nvfp4", calibration=batches)
    assert len(report.converted) == 5 and not report.notes
    assert error_of(model, original, unseen) < 0.7 * error_of(converted(original, "nvfp4")[0], original, unseen)
    monkeypatch.setattr("mxtensor._quantization.calibration.tracing.likely_blocks", lambda model, jobs: [])
    assert_same_weights(model, converted(original, "nvfp4", calibration=batches)[0])


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.tail = Mixer(), nn.Linear(64, 64)

    def forward(self, x):
        self.mixer(x, None)
        return self.tail(x)


def test_a_child_that_writes_to_its_input_is_never_skipped(monkeypatch):
    original = nn.Sequential(AddsInPlace(), AddsInPlace())
    with torch.inference_mode():  # Such tensors have no version to compare.
        batches = low_rank(2, 64)
    quick, _ = converted(original, "nvfp4", calibration=batches)
    monkeypatch.setattr(segment, "jobs_inside", lambda module, jobs: [])
    assert_same_weights(quick, converted(original, "nvfp4", calibration=batches)[0])


def test_torchs_own_attention_is_seen_into():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2).eval()
    report = mx.convert(model, "mxfp4", calibration=[torch.randn(4, 32, 64)])
    assert [weight.method for weight in report.converted.values()] == ["gptq"] * 8


def test_an_included_head_is_calibrated_and_stays_tied():
    model, report = converted(tiny_model("llama"), "nvfp4", include="*", calibration=tokens(2))
    assert model.lm_head.weight is model.model.embed_tokens.weight and is_packed(model.lm_head.weight)
    assert {weight.method for weight in report.converted.values()} == {"gptq"}


def test_only_one_feeds_statistics_are_alive_at_a_time(monkeypatch):
    alive, most, statistics = weakref.WeakSet(), [], segment.Statistics

    def counted(*arguments):
        alive.add(made := statistics(*arguments))
        most.append(len(alive))
        return made

    monkeypatch.setattr(segment, "Statistics", counted)
    converted(tiny_model("llama"), "nvfp4", calibration=tokens(1))
    assert most == [1] * 8  # Each block has four distinct inputs.


@pytest.mark.parametrize("method", ["rtn", "search", "gptq"])
def test_fused_layers_share_both_global_scales(method):
    original, batches, inputs = tiny_model("llama"), tokens(2), []
    attention = original.model.layers[0].self_attn
    attention.k_proj.weight.data *= 5
    with attention.q_proj.register_forward_pre_hook(lambda module, x: inputs.append(x[0])), torch.no_grad():
        original(torch.cat(batches))
    model, _ = converted(original, "nvfp4", "nvfp4", method=method, calibration=batches)
    attention = model.model.layers[0].self_attn
    weights = [layer.weight for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert len({weight.global_scale.item() for weight in weights}) == 1
    (scale,) = torch.cat([weight._input_scale for weight in weights]).unique().tolist()
    assert scale == pytest.approx(2 * inputs[0].abs().max().item() / (6 * 448))
    assert error_of(model, original, batches[0]) < 0.5


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_what_padding_holds_makes_no_difference(method):
    original, (ids, other) = tiny_model("llama"), tokens(2, vocabulary=128)
    mask = torch.arange(64) < torch.tensor([[64], [20]])
    models = [
        converted(original, "nvfp4", "nvfp4", method=method, calibration=[batch])[0]
        for batch in ({"input_ids": ids.where(mask, filler), "attention_mask": mask.long()} for filler in (0, other))
    ]
    assert_same_weights(*models)
    for a, b in zip(*(filter(is_packed, model.parameters()) for model in models), strict=True):
        assert_equal(a._input_scale, b._input_scale)


def test_it_is_repeatable_and_leaves_the_models_state_alone():
    original, batches = mlp().train(), low_rank(2)
    kept, random_state = copy.deepcopy(batches), torch.get_rng_state()
    model, _ = converted(original, "nvfp4", calibration=iter(batches))
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(torch.cat(batches), torch.cat(kept))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    twin = copy.deepcopy(original)
    with torch.inference_mode(), torch.autocast("cpu"):
        mx.convert(twin, "nvfp4", calibration=batches)
    assert_same_weights(model, twin)


def test_identical_zero_and_non_finite_inputs_do_no_harm():
    original, x = mlp(), torch.randn(1, 70)
    batches = [torch.zeros(64, 70), x.expand(64, 70), torch.full((4, 70), torch.nan), torch.empty(0, 70)]
    model, _ = converted(original, "nvfp4", "nvfp4", calibration=batches)
    assert relative_error(exact(model[0].weight), original[0].weight) < 0.15
    assert error_of(model, original, x) < 0.3


def test_a_weight_that_holds_nan_is_skipped():
    model = mlp()
    model[3].weight.data[0, 0] = torch.nan
    report = mx.convert(model, "nvfp4", calibration=low_rank(1))
    assert list(report.converted) == ["0.weight"] and "NaN" in report.skipped["3.weight"]


def interrupted():
    yield torch.randn(64, 70)
    raise OSError("the disk went away")


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"calibration": []}, ValueError, "empty"),
        ({"calibration": [torch.empty(0, 70), {}]}, ValueError, "empty"),
        ({"calibration": [torch.randn(5, 70)]}, ValueError, "too short"),
        ({"calibration": [torch.full((99, 70), torch.nan)]}, ValueError, "too short"),
        ({"calibration": [torch.randn(5, 70)], "method": "rtn", "activations": "nvfp4"}, ValueError, "too short"),
        ({"calibration": "notes.txt"}, TypeError, "tokenize"),
        ({"calibration": torch.randn(64, 70)}, TypeError, "in a list"),
        ({"calibration": ["some text"]}, TypeError, "batch 0 is a str"),
        ({"calibration": [torch.randn(64, 70), torch.randn(64, 9)]}, RuntimeError, "shapes"),
        ({"calibration": interrupted()}, OSError, "disk"),
        ({"method": "gptq"}, ValueError, "needs calibration"),
        ({"method": "search", "calibration": [torch.randn(64, 70)]}, ValueError, "leave it out"),
    ],
)
def test_bad_calibration_is_refused_before_any_weight_changes(options, error, message):
    model = mlp()
    before, values = list(model.parameters()), copy.deepcopy(model)
    with pytest.raises(error, match=message):
        mx.convert(model, "nvfp4", **options)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert_same_weights(model, values)


@pytest.mark.parametrize("format, default", [("nvfp4", "search"), ("mxfp4", "rtn"), ("mxfp8", "rtn")])
def test_methods_without_data_are_scale_rules(format, default):
    original = mlp()
    for method in ("rtn", "SEARCH", None):
        rule = "search" if (method or default).lower() == "search" else None
        expected = mx.quantize(original[0].weight, format, scale_rule=rule)
        assert_same_bytes(converted(original, format, method=method)[0][0].weight, expected)
    with pytest.raises(ValueError, match="needs calibration"):
        converted(original, format, method="gptq")
