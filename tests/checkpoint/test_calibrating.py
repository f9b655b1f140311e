"""Calibration from disk, a block at a time. `convert` on the loaded model is the oracle for its bytes."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint import journal, paging, writing
from mxtensor._checkpoint.files.folders import STAGING
from mxtensor._cli import main
from mxtensor._quantization.calibration import loop, shelf, statistics
from tests.calibration.test_kv_cache import cache_scales
from tests.checkpoint.support import MODELS, assert_same_weights, dense_model, edit_tensors, file_bytes, raw_tensors
from tests.support.models import dense_twin, save_with_tokenizer
from tests.support.numerics import assert_equal, is_packed

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*own loader cannot read")

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
LLAMA = MODELS["llama"] | SMALL
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "llama": LLAMA | {"num_hidden_layers": 3},
    "gpt2": MODELS["gpt2"] | {"n_embd": 32, "n_inner": 32, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": MODELS["mixtral"] | SMALL,
    "granitemoe": MODELS["granitemoe"] | SMALL,
    "gpt_oss": MODELS["gpt_oss"] | SMALL | WINDOWS,
    "gemma2": LLAMA | WINDOWS,
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "jamba": MODELS["mixtral"]
    | SMALL
    | {"num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["local", "global"], 1]],
        "window_size": 8,
        "vocab_size": 128,
        "max_position_embeddings": 64,
    },
    # Its later blocks attend to keys and values that the earlier ones leave in an argument.
    "gemma4_text": LLAMA
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 8,
        "layer_types": WINDOWS["layer_types"] * 2,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 128,
    },
    # Each block is handed the position bias by the one before it.
    "t5": {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 4, "num_layers": 2, "vocab_size": 128},
}
IDS = torch.randint(128, (3, 40), generator=torch.Generator().manual_seed(0))
BATCHES = [IDS[:1], {"input_ids": IDS[1:], "attention_mask": (torch.arange(40) < torch.tensor([[40], [25]])).long()}]
W4A4 = {"format": "nvfp4", "activations": "nvfp4", "calibration": BATCHES}
WHOLE = "the whole model is loaded"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("calibrating")

    def folder(kind):
        if not (root / kind).exists():
            if kind == "t5":
                model = transformers.T5EncoderModel(transformers.T5Config(**KINDS[kind]))
            else:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setitem(MODELS, kind, KINDS[kind])
                    model = dense_model(kind, torch.bfloat16 if kind == "mixtral" else torch.float32)
            save_with_tokenizer(model, root / kind)
            (root / kind / "model.safetensors").unlink()
            model.save_pretrained(root / kind, max_shard_size="20kB")
        return root / kind

    return folder


@pytest.fixture
def blocks_run(monkeypatch):
    """The names of the blocks that are worked on, and a set of names, at one of which the run is killed."""
    names, process = [], loop.Loop._process

    def noted(self, block, chain=None):
        if block.name in kill_at:
            kill_at.clear()
            raise Killed
        names.append(block.name)
        process(self, block, chain)

    kill_at = set()
    monkeypatch.setattr(loop.Loop, "_process", noted)
    return names, kill_at


def assert_as_in_memory(source, out, model=None, **options):
    report = mx.quantize_checkpoint(source, out, to="mxtensor", **options)
    expected = mx.load(source) if model is None else model
    in_memory = mx.convert(expected, **options)
    assert_same_weights(mx.load(out), expected)
    assert {w.method for w in report.converted.values()} == {w.method for w in in_memory.converted.values()}
    assert all(f"{name}: {note}" in report.notes for name, note in in_memory.notes.items())
    return report


def loads_whole(report):
    return any(WHOLE in note for note in report.notes)


QUICK = [("gpt2", "rtn"), ("mixtral", "gptq"), ("lfm2", "rtn"), ("gemma2", "gptq"), ("t5", "rtn")]


@pytest.mark.parametrize(
    ("kind", "method"),
    [pytest.param(k, m, marks=() if (k, m) in QUICK else pytest.mark.slow) for k in KINDS for m in ("gptq", "rtn")],
)
def test_the_bytes_are_those_of_convert(kind, method, saved, out):
    report = assert_as_in_memory(saved(kind), out, method=method, **W4A4)
    assert loads_whole(report) == (kind == "t5")
    assert not (out / STAGING).exists()


@pytest.mark.parametrize(
    "options",
    [
        {"head": "mxfp8", "include": "*.1.mlp.*"},
        pytest.param({"include": "lm_head", "method": "search"}, marks=pytest.mark.slow),
        pytest.param({"include": "*", "format": "fp8_block", "activations": "fp8"}, marks=pytest.mark.slow),
        pytest.param({"bits_per_weight": 6}, marks=pytest.mark.slow),
        pytest.param({"bits_per_weight": 6, "calibration": None}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tied_heads_and_budgets(options, saved, out):
    report = assert_as_in_memory(saved("llama"), out, **W4A4 | options)
    assert loads_whole(report) == ("bits_per_weight" in options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(("format", "layout"), [("mxfp8", "compressed-tensors"), ("fp8", "mxtensor")])
def test_a_packed_source_is_calibrated_as_its_decoded_model(kind, format, layout, saved, tmp_path, out):
    mx.quantize_checkpoint(saved(kind), tmp_path / "packed", format, layout)
    decoded = mx.load(saved(kind))
    decoded.load_state_dict(dense_twin(mx.load(tmp_path / "packed")).state_dict())
    assert_as_in_memory(tmp_path / "packed", out, decoded, **W4A4)


@pytest.mark.slow
def test_a_source_in_float8_is_calibrated_as_it_loads(llama, out):
    def to_float8(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            tensors[f"{name}_scale"] = tensors[name].float().abs().amax() / 448
            tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).to(torch.float8_e4m3fn)

    edit_tensors(llama, to_float8)
    assert_as_in_memory(llama, out, **W4A4)


def test_packed_weights_gain_input_scales_and_keep_their_bytes(saved, tmp_path, out):
    mx.quantize_checkpoint(saved("gpt2"), tmp_path / "packed", "nvfp4", "mxtensor")
    mx.quantize_checkpoint(tmp_path / "packed", out, to="mxtensor", **W4A4)
    before, after = raw_tensors(tmp_path / "packed"), raw_tensors(out)
    for name, tensor in before.items():
        assert_equal(after[name], tensor)
    decoded = dense_twin(mx.load(tmp_path / "packed"))
    mx.convert(decoded, method="rtn", **W4A4)
    scales = {f"{name}.input_scale": q._input_scale for name, q in decoded.named_parameters() if is_packed(q)}
    assert after.keys() - before.keys() == scales.keys()
    for name, scale in scales.items():
        assert_equal(after[name], scale)


@pytest.mark.parametrize("kind", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_one_block_is_in_memory_at_a_time_and_activations_spill(kind, saved, out, monkeypatch):
    alive, most, spilled = weakref.WeakKeyDictionary(), [], []
    read, spill, keep = paging.PagedModel._read, shelf._spill, journal.Journal.keep

    def count(tensors):
        alive.update(
            {tensor.untyped_storage(): re.search(r"layers\.\d", n)[0] for n, tensor in tensors if "layers" in n}
        )
        most.append(len(set(alive.values())))

    def counted_read(self, loader):
        count((tensors := read(self, loader)).items())
        return tensors

    def counted_keep(self, block, chain):
        block.pack()
        count((job.name, job.packed._data) for job in block.jobs)
        keep(self, block, chain)

    monkeypatch.setattr(paging.PagedModel, "_read", counted_read)
    monkeypatch.setattr(journal.Journal, "keep", counted_keep)
    monkeypatch.setattr(shelf, "_spill", lambda tensor, path: spilled.append(path) or spill(tensor, path))
    monkeypatch.setattr(journal, "ACTIVATION_BYTES", 8000)
    monkeypatch.setattr(statistics, "EXPERT_BYTES", 1)
    gc.disable()  # A cycle would hold a block for as long as the collector pleases.
    try:
        assert_as_in_memory(saved(kind), out, **W4A4)
    finally:
        gc.enable()
    assert max(most) == 1
    assert spilled and all(out in path.parents for path in spilled)


@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "rtn"), *(pytest.param(kind, "gptq", marks=pytest.mark.slow) for kind in ("llama", "gemma4_text"))],
)
def test_it_resumes_after_the_last_finished_block(kind, method, saved, blocks_run, tmp_path, out):
    (names, kill_at), options = blocks_run, W4A4 | {"method": method, "head": "mxfp8", "to": "mxtensor"}
    expected = mx.quantize_checkpoint(saved(kind), tmp_path / "straight", **options)
    once = list(names)
    names.clear()
    kill_at.add("model.layers.2")
    with pytest.raises(Killed):
        mx.quantize_checkpoint(saved(kind), out, **options)
    assert [path.name for path in out.iterdir()] == [STAGING]
    report = mx.quantize_checkpoint(saved(kind), out, **options)
    assert names == once
    assert file_bytes(out) == file_bytes(tmp_path / "straight")
    assert (report.converted, report.notes) == (expected.converted, expected.notes)


@pytest.mark.slow
def test_a_kill_at_any_write_loses_at_most_one_block(saved, blocks_run, tmp_path, monkeypatch):
    (names, _), options = blocks_run, W4A4 | {"method": "rtn", "calibration": BATCHES[:1], "to": "mxtensor"}
    writes, write = [], journal.Stage.writing

    def counted(self, name):
        writes.append(name)
        if len(writes) == fatal:
            raise Killed
        return write(self, name)

    fatal = 0
    monkeypatch.setattr(journal.Stage, "writing", counted)
    mx.quantize_checkpoint(saved("gpt2"), tmp_path / "0", **options)
    for fatal in range(1, writes.index("model.safetensors") + 3):
        writes.clear()
        names.clear()
        with pytest.raises(Killed):
            mx.quantize_checkpoint(saved("gpt2"), tmp_path / str(fatal), **options)
        mx.quantize_checkpoint(saved("gpt2"), tmp_path / str(fatal), **options)
        assert len(names) <= 3
        assert file_bytes(tmp_path / str(fatal)) == file_bytes(tmp_path / "0")


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"calibration": [IDS[1:2]]}, {"method": "search"}, {"to": "modelopt"}], ids=str)
def test_only_the_same_calibration_is_resumed(change, saved, blocks_run, tmp_path, out, monkeypatch):
    (names, _), options = blocks_run, W4A4 | {"method": "rtn", "calibration": [IDS[:1]], "to": "mxtensor"}

    def kill(*unused):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(writing, "copy_side_file", kill)  # The shard is written by then.
        mx.quantize_checkpoint(saved("llama"), out, **options)
    mx.quantize_checkpoint(saved("llama"), out, **options | change)
    assert len(names) == (3 if "to" in change else 6)
    mx.quantize_checkpoint(saved("llama"), tmp_path / "straight", **options | change)
    assert file_bytes(out) == file_bytes(tmp_path / "straight")


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("gpt2", "rtn"),
        *(pytest.param(kind, "gptq", marks=pytest.mark.slow) for kind in ("llama", "mixtral", "granitemoe")),
    ],
)
def test_what_smoothing_changes_is_exported_and_resumed(kind, method, saved, blocks_run, out):
    options = W4A4 | {"method": method, "smooth": True, "exclude": "*.0.attn.*" if kind == "gpt2" else "*.k_proj"}
    blocks_run[1].update({"model.layers.1", "transformer.h.1"})
    with pytest.raises(Killed):
        mx.quantize_checkpoint(saved(kind), out, to="mxtensor", **options)
    report = assert_as_in_memory(saved(kind), out, **options)
    before, after = raw_tensors(saved(kind)), raw_tensors(out)
    norms = [name for name in before if re.search(r"(ln_2|post_attention_layernorm)\.weight", name)]
    assert len(norms) >= 2 and not any(torch.equal(before[name], after[name]) for name in norms)
    assert all(weight.error < 0.3 for weight in report.converted.values())  # Against the smoothed weight.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "gemma4_text"])
def test_cache_scales_come_from_the_finished_blocks_and_are_resumed(kind, saved, blocks_run, tmp_path, out):
    def stored(folder):
        return [tensor.item() for name, tensor in sorted(raw_tensors(folder).items()) if name.endswith("v_scale")]

    options = {"calibration": BATCHES, "kv_cache": "fp8", "to": "mxtensor"}
    blocks_run[1].add("model.layers.1")
    with pytest.raises(Killed):
        mx.quantize_checkpoint(saved(kind), out, "nvfp4", smooth=True, **options)
    mx.quantize_checkpoint(saved(kind), out, "nvfp4", smooth=True, **options)
    assert len(blocks_run[0]) == KINDS[kind]["num_hidden_layers"]
    expected = [scales.values for scales in cache_scales(dense_twin(mx.load(out)), BATCHES).values()]
    assert stored(out) == pytest.approx(expected, rel=0.02 if kind == "mixtral" else 1e-3)
    assert not loads_whole(mx.quantize_checkpoint(out, tmp_path / "again", **options))
    assert stored(tmp_path / "again") == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("runs", [False, True])
def test_a_function_for_the_batches_loads_the_blocks_only_by_running_the_model(runs, saved, out):
    def batches(model, tokenizer):
        if runs:
            assert_equal(model(IDS).logits.detach(), mx.load(saved("gpt2"))(IDS).logits.detach())
        assert model.transformer.h[1].ln_1.weight.is_meta != runs
        yield IDS

    report = mx.quantize_checkpoint(saved("gpt2"), out, **W4A4 | {"method": "rtn", "calibration": batches})
    assert loads_whole(report) == runs


@pytest.mark.slow
@pytest.mark.parametrize("tangle", ["a weight", "a layer", "an output"])
def test_a_model_that_reaches_into_its_blocks_is_loaded_whole(tangle, saved, out, monkeypatch):
    body = transformers.LlamaModel
    forward = body.forward

    def reaching(self, *args, **kwargs):
        outputs = []
        with self.layers[0].register_forward_hook(lambda module, inputs, output: outputs.append(output)):
            result = forward(self, *args, **kwargs)
        hidden, first = result.last_hidden_state, self.layers[0]
        extra = {
            "a weight": lambda: first.input_layernorm.weight,
            "a layer": lambda: nn.functional.linear(hidden, first.self_attn.o_proj.weight),
            "an output": lambda: outputs[0],
        }
        result.last_hidden_state = hidden + extra[tangle]()
        return result

    monkeypatch.setattr(body, "forward", reaching)
    assert loads_whole(assert_as_in_memory(saved("llama"), out, head="mxfp8", **W4A4))


def test_needs_are_stated_before_any_weight_is_read(saved, out, capsys, monkeypatch):
    def stated(*arguments):
        main(["quantize", str(saved("llama")), str(out), "--format", "nvfp4", "--device", "cpu", *arguments])

    def stop(*unused):
        raise Killed

    monkeypatch.setattr(paging.PagedModel, "__init__", stop)
    with pytest.raises(Killed):
        stated("--calibration", "self", "--windows", "4", "--length", "50")
    said = capsys.readouterr().err
    assert re.search(r"on 200 tokens needs about [\d.]+ .B of memory.* and [\d.]+ .B of disk", said)
    assert "since it writes its own calibration text" in said
    once = iter(BATCHES)
    report = mx.quantize_checkpoint(saved("llama"), out, "nvfp4", calibration=once, dry_run=True)
    assert "of memory" in report.notes[0] and not loads_whole(report)
    assert len(list(once)) == len(BATCHES) and not out.exists()


def test_a_weight_that_is_not_finite_is_named_before_any_block_is_rounded(llama, blocks_run, out):
    edit_tensors(llama, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        mx.quantize_checkpoint(llama, out, **W4A4)
    assert not blocks_run[0]
