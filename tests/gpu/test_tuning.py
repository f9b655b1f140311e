"""`mxtensor tune` stores only correct and clearly faster candidates, and selection uses only what it can trust."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends import reference, selection, trials, tuning
from mxtensor._backends.interface import EVERYTHING, Kernel, Problem, describe_device
from mxtensor._cli import main
from mxtensor._formats import MXFP4, NVFP4
from tests.support.backend_triton import interpreting
from tests.support.gpu import needs_gpu, no_fallback, posing_as
from tests.support.models import tiny_model
from tests.support.native_host import on_host
from tests.support.numerics import assert_product, exact, reference_quantize, varied

BF16 = torch.bfloat16
CPU = torch.device("cpu")


class Tile(NamedTuple):
    size: int


def restart():
    """What a new process knows."""
    tuning._entries.cache_clear()
    selection.forget_choices()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(selection, "_faults", {})
    restart()
    yield
    restart()


@pytest.fixture
def card(monkeypatch):
    """A card with two kernels of three tiles each. `times` stands in for its clock, and `spoil` breaks a tile."""
    state = SimpleNamespace(times={}, spoil={}, runs=[])

    def kernel(name):
        def run(p):
            state.runs.append((name, p.settings.size))
            return state.spoil.get(state.runs[-1], lambda out: out)(reference.product(p))

        def candidates(problem):
            return [Tile(2), Tile(3)] if problem.rows != 7 else []

        return Kernel(
            name, "product", EVERYTHING, lambda problem: None, run, settings=lambda _: Tile(1), candidates=candidates
        )

    def timer(trial, calls, pool):
        return cycle(state.times.get((trial.kernel.name, trial.settings.size), [100.0])).__next__

    monkeypatch.setattr("mxtensor._backends.vendor.KERNELS", (kernel("vendor.first"), kernel("vendor.second")))
    monkeypatch.setattr(trials, "graph_timer", timer)
    monkeypatch.setattr(trials, "CACHE_BYTES", 1)
    with posing_as("sm_90") as state.device, mx.use_backends("vendor", "reference"):
        yield state


def problem(rows=8):
    return Problem("product", describe_device(CPU), MXFP4, BF16, rows, 64, columns=48, out_dtype=BF16)


def used(card, rows=8, columns=48):
    """The kernel and tile that a product runs in a new process, and whether `explain` credits the table."""
    restart()
    x, q = varied(rows, 64, dtype=BF16), reference_quantize(varied(columns, 64), "mxfp4")
    assert_product(F.linear(x, q), exact(x) @ exact(q).T)
    explanation = mx.explain(x, q)
    assert explanation.kernel == card.runs[-1][0] and explanation.kernel not in explanation.declined
    assert ("mxtensor tune" in str(explanation)) == explanation.tuned
    return *card.runs[-1], explanation.tuned


DEFAULT = ("vendor.first", 1, False)


@pytest.mark.parametrize("fastest", [("vendor.first", 3), ("vendor.second", 1), ("vendor.second", 2)])
def test_the_winner_serves_its_own_shape_and_bucket(card, fastest):
    card.times = {fastest: [50.0], ("vendor.first", 2): [70.0]}
    trials.tune(problem(), CPU)
    assert used(card) == used(card, rows=2) == (*fastest, True)
    assert used(card, rows=1) == used(card, rows=9) == used(card, columns=32) == DEFAULT
    with mx.use_backends("vendor"):
        assert used(card) == DEFAULT


def test_settings_that_are_no_candidate_for_these_rows_are_not_used(card):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(), CPU)
    assert used(card, rows=7) == DEFAULT


@pytest.mark.parametrize(
    "samples", [[99.0], [70.0, 90.0, 110.0], [50.0] * trials.ROUNDS + [100.0] * 99], ids=["slight", "noisy", "lucky"]
)
def test_a_gain_within_the_noise_does_not_win(card, samples):
    card.times = {("vendor.second", 2): samples}
    assert trials.tune(problem(), CPU).winner is None
    assert used(card) == DEFAULT


def one_far_off(out):
    out[-1, -1] += 0.2 * out[-1].float().square().mean().sqrt()
    return out


SPOILERS = {
    "by relative norm": lambda out: out * 1.01,
    "1 of its results": one_far_off,
    "by nan": lambda out: out.index_fill(0, torch.tensor([3]), torch.nan),
    "not torch.bfloat16": torch.Tensor.float,
    "ZeroDivisionError": lambda out: 1 / 0,
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_wrong_candidate_cannot_win(card, message):
    card.times = {("vendor.first", 2): [10.0], ("vendor.first", 3): [50.0]}
    card.spoil = {("vendor.first", 2): SPOILERS[message]}
    outcome = trials.tune(problem(512), CPU)
    assert message in outcome.trials[1].fault
    assert used(card, rows=512) == ("vendor.first", 3, True)


def test_a_candidate_does_not_pass_on_the_answer_that_another_left_in_memory(card):
    memory = torch.empty(8, 48, dtype=BF16)
    card.spoil = {("vendor.first", 1): memory.copy_, ("vendor.first", 2): lambda out: memory}
    assert [trial.fault is None for trial in trials.compete(problem(), CPU).trials[:3]] == [True, False, True]


def test_a_wrong_default_loses_to_a_slower_candidate(card):
    card.times = {("vendor.first", 1): [10.0], ("vendor.second", 3): [90.0]}
    card.spoil = {("vendor.first", 1): torch.neg}
    trials.tune(problem(), CPU)
    assert used(card) == ("vendor.second", 3, True)


def test_a_winner_that_fails_later_gives_way_to_the_default(card):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(), CPU)
    card.spoil = {("vendor.first", 3): torch.neg}
    with pytest.warns(RuntimeWarning, match="vendor.first failed"):
        assert used(card) == DEFAULT


def test_runs_merge_and_a_later_result_replaces_an_earlier(card):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(8), CPU)
    trials.tune(problem(16), CPU)
    card.times = {}
    trials.tune(problem(16), CPU)
    assert (used(card, 8), used(card, 16)) == (("vendor.first", 3, True), DEFAULT)


def test_overlapping_runs_lose_no_entry(card):
    kernel = selection.accepting(problem())[0]
    problems = [replace(problem(), columns=columns) for columns in range(1, 25)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: tuning.store(each, (), kernel, Tile(2)), problems))
    assert all(tuning.winner(each, (), [kernel]).settings(each) == Tile(2) for each in problems)


def test_an_interrupted_write_leaves_the_old_table(card, monkeypatch):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(8), CPU)

    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.write_text", write_half)
        trials.tune(problem(16), CPU)
    assert used(card) == ("vendor.first", 3, True)


def with_entry(entry):
    return lambda table: json.dumps(table | {"entries": dict.fromkeys(table["entries"], entry)}).encode()


DAMAGE = {
    "empty": lambda table: b"",
    "cut short": lambda table: json.dumps(table).encode()[:-9],
    "not text": lambda table: b"\xff\xfe\xfd",
    "nested": lambda table: b"[" * 100_000,
    "a list": lambda table: b"[]",
    "entries in a list": lambda table: json.dumps(table | {"entries": list(table["entries"])}).encode(),
    "another identity": lambda table: json.dumps(table | {"identity": {}}).encode(),
    "a number": with_entry(3),
    "no settings": with_entry({"kernel": "vendor.first"}),
    "a list for a kernel": with_entry({"kernel": ["vendor.first"], "settings": "Tile(size=3)"}),
    "unknown kernel": with_entry({"kernel": "vendor.third", "settings": "Tile(size=3)"}),
    "the reference": with_entry({"kernel": "reference.product", "settings": "None"}),
    "a cast": with_entry({"kernel": "triton.quantize", "settings": "None"}),
    "no candidate": with_entry({"kernel": "vendor.first", "settings": "Tile(size=4)"}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_table_is_ignored_until_tuning_mends_it(card, damage):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(), CPU)
    path = tuning.table_path(card.device)
    path.write_bytes(DAMAGE[damage](json.loads(path.read_text())))
    assert used(card) == DEFAULT
    trials.tune(problem(), CPU)
    assert used(card) == ("vendor.first", 3, True)


@pytest.mark.parametrize(
    "name, value",
    [
        ("torch.__version__", "9.9"),
        ("torch.version.cuda", "99.0"),
        ("mxtensor._backends.triton.support.triton_version", lambda: (9, 9)),
        ("mxtensor._backends.tuning._kernel_digest", lambda: "edited"),
    ],
)
def test_a_table_holds_for_its_own_versions(card, monkeypatch, name, value):
    card.times = {("vendor.first", 3): [50.0]}
    trials.tune(problem(), CPU)
    monkeypatch.setattr(name, value)
    assert used(card) == DEFAULT


def test_cards_of_one_model_share_a_table(card):
    path = tuning.table_path(card.device)
    assert tuning.table_path(replace(card.device, index=3)) == path
    assert tuning.table_path(replace(card.device, name="NVIDIA H200")) != path


@pytest.mark.parametrize("groups", [None, 16])
def test_timed_calls_read_more_than_the_cache_holds(card, monkeypatch, groups):
    monkeypatch.setattr(trials, "CACHE_BYTES", 100_000)
    calls = trials.rotation(replace(problem(2), format=NVFP4, groups=groups), CPU)
    matrices = set()
    for p in calls:
        reached = [0] if groups is None else p.offsets.diff(prepend=p.offsets.new_zeros(1)).nonzero().flatten().tolist()
        matrices |= {(p.b.data.data_ptr(), group) for group in reached}
    assert len(matrices) * 48 * 36 > 50_000


@pytest.mark.parametrize("kind, activations", [("gpt2", None), ("qwen3_moe", "mxfp4"), ("gpt_oss", None)])
def test_the_command_covers_every_product_of_a_model_from_its_config(card, tmp_path, capsys, kind, activations):
    model = tiny_model(kind, dtype=BF16)
    model.config.save_pretrained(tmp_path / "model")
    card.times = {("vendor.second", 2): [50.0]}
    formats = ["--format", "mxfp4", *(["--activations", activations] if activations else [])]
    assert main(["tune", str(tmp_path / "model"), *formats, "--tokens", "16", "--device", "cpu", "--verbose"]) == 0
    printed = capsys.readouterr().out
    assert "vendor.second Tile(size=2) wins, 50.0 us" in printed and "100.0 us  vendor.second Tile(size=3)" in printed
    mx.convert(model, "mxfp4", activations)
    card.runs.clear()
    restart()
    with torch.no_grad():
        model(torch.randint(128, (1, 16)))
    assert set(card.runs) == {("vendor.second", 2)}


def test_only_the_config_comes_from_the_hub(card, tmp_path, monkeypatch, capsys):
    tiny_model("llama").config.save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *file: asked.append(file) or tmp_path / file[1])
    assert main(["tune", "owner/model", "--tokens", "3", "8", "--include", "*.k_proj", "--device", "cpu"]) == 0
    assert asked == [("owner/model", "config.json")]
    assert capsys.readouterr().out.splitlines()[1:-1] == ["32x64, 8 rows: vendor.first, 100.0 us; nothing beats it"]


@pytest.mark.parametrize(
    "config, message",
    [
        (None, "there is no"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "mxfp4"}}, "name its --format"),
        ({"model_type": "unheard_of"}, "is never run"),
    ],
)
def test_a_model_that_cannot_be_tuned_is_named(card, tmp_path, capsys, config, message):
    pytest.importorskip("transformers")
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["tune", str(tmp_path), "--device", "cpu"]) == 1
    assert message in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_reported_before_any_timing(card, tmp_path, capsys):
    (tmp_path / "tuning").touch()
    assert main(["tune", "--device", "cpu"]) == 1
    assert "MXTENSOR_CACHE_DIR" in capsys.readouterr().err and not card.runs


def test_without_a_gpu_the_command_says_so(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["tune"]) == 1
    assert "on a GPU, and torch sees none" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_kernels_take_part(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton is not being interpreted")
    monkeypatch.setattr(trials, "CACHE_BYTES", 1)
    monkeypatch.setattr(trials, "graph_timer", lambda trial, *_: lambda: 1.0 + (trial.kernel.backend == "native"))
    x, q = varied(4, 256, dtype=BF16), reference_quantize(varied(32, 256), "nvfp4")
    with on_host("sm_89"), mx.use_backends("-cpu"), interpreting():
        assert mx.explain(x, q).kernel == "native.decode"
        outcome = trials.tune(replace(problem(4), format=NVFP4, depth=256, columns=32), CPU)
        assert [trial.fault for trial in outcome.trials] == [None] * len(outcome.trials)
        assert mx.explain(x, q).kernel == "triton.product"
        assert_product(F.linear(x, q), exact(x) @ exact(q).T)


@needs_gpu
def test_tuning_on_cuda(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1, "num_local_experts": 4}
    transformers.AutoConfig.for_model("mixtral", **sizes).save_pretrained(tmp_path)
    layers = ["--include", "*.q_proj", "*.down_proj"]
    with no_fallback():
        assert main(["tune", str(tmp_path), "--format", "mxfp4", "--tokens", "4", *layers, "--verbose"]) == 0
        printed = capsys.readouterr().out
        assert "4x1024x1024, 8 rows" in printed and "failed" not in printed
        x, q = varied(4, 1024, dtype=BF16), reference_quantize(varied(1024, 1024), "mxfp4")
        (line,) = (line for line in printed.splitlines() if line.startswith("1024x1024, 4 rows"))
        assert mx.explain(x.cuda(), q.cuda()).tuned == ("wins" in line)
        assert_product(F.linear(x.cuda(), q.cuda()), exact(x) @ exact(q).T)
