"""Calibration text: reading files as people save them, and cutting or writing windows."""

import gzip
import json
import random
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from mxtensor._cli import main
from mxtensor._cli.options import load_language_model
from mxtensor._quantization.calibration.reading import read_documents
from mxtensor._quantization.calibration.text import calibration_batches, evaluation_windows
from tests.support.models import save_with_tokenizer, tiny_model

pytest.importorskip("chardet")
pytestmark = pytest.mark.filterwarnings("error:.*(is a guess|is not used)")

ENGLISH = (
    "The café by the station opens at seven.\n\nIts owner\u2019s naïve dog sleeps under the “best” table all day.\n"
)
RUSSIAN = "Вчера вечером мы долго гуляли по старому городу и говорили о книгах.\n" * 4  # noqa: RUF001
JAPANESE = "今日は朝から雨が降っていたので、家で静かに本を読んで過ごしました。\n" * 4
SPANISH = "Mañana el señor Muñoz enseñará cómo añadir azúcar y limón al té, según él decía.\n" * 4
POLISH = "Jutro rano pójdę do księgarni, żeby kupić książkę o podróżach, którą poleciła mi siostra.\n" * 4
TURKISH = "Öğretmen bugün sınıfta çocuklara ışığın nasıl kırıldığını uzun uzun anlattı.\n" * 4  # noqa: RUF001
LITHUANIAN = "Šį rudenį miške buvo daug grybų, todėl mes su seneliu ėjome jų rinkti kiekvieną dieną.\n" * 4


def written(tmp_path, data, name="notes.txt"):
    path = tmp_path / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    return load_language_model(
        save_with_tokenizer(tiny_model("llama"), tmp_path_factory.mktemp("model"), template), None
    )


def text_of(window):
    return bytes(window.flatten().tolist()).decode()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text, encoding",
    [
        *((ENGLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        (SPANISH, "cp1252"),
        (POLISH, "cp1250"),
        (POLISH, "iso8859_2"),
        (TURKISH, "cp1254"),
        (LITHUANIAN, "cp1257"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_any_usual_encoding_and_line_ending(text, encoding, ending, tmp_path):
    path = written(tmp_path, text.replace("\n", ending).encode(encoding))
    with nullcontext() if encoding.startswith("utf") else pytest.warns(UserWarning, match="is a guess.*--encoding"):
        assert read_documents(path) == [text]
    assert read_documents(path, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_count_however_late_they_come(encoding, tmp_path):
    text = "Nothing but plain letters for a long time.\n" * 10_000 + SPANISH
    with warnings.catch_warnings(action="ignore"):
        assert read_documents(written(tmp_path, text.encode(encoding))) == [text]


def test_damaged_unicode_is_never_read_silently(tmp_path):
    path = written(tmp_path, RUSSIAN.encode() + b"\xff")
    with pytest.warns(UserWarning, match="is a guess"):
        read_documents(path)
    with pytest.raises(ValueError, match=f"byte {len(RUSSIAN.encode())} is not valid UTF-8"):
        read_documents(path, encoding="UTF8")
    for name in ("klingon", "base64"):
        with pytest.raises(ValueError, match="is not a text encoding"):
            read_documents(path, encoding=name)


def test_the_encoding_option_reaches_every_reader(tmp_path, capsys):
    folder, text = save_with_tokenizer(tiny_model("llama"), tmp_path / "model"), " ".join(map(str, range(100)))
    files = {
        "cp037": written(tmp_path, text.encode("cp037"), "a.txt"),
        "ascii": written(tmp_path, text, "b.txt"),
    }
    small, results = ["--format", "mxfp4", "--windows", "2", "--length", "32", "--device", "cpu"], []
    for encoding, path in files.items():
        given = ["--calibration", str(path), "--encoding", encoding, *small]
        assert main(["eval", folder, "--text", str(path), "--calibration-windows", "2", "--json", "-", *given]) == 0
        measured = json.loads(capsys.readouterr().out)["results"]
        assert main(["quantize", folder, str(tmp_path / encoding), *given]) == 0
        results.append((measured, (tmp_path / encoding / "model.safetensors").read_bytes()))
        capsys.readouterr()
    assert results[0] == results[1]
    with pytest.raises(ValueError, match="is not valid ASCII"):
        mx.quantize_checkpoint(folder, tmp_path / "out", "mxfp4", calibration=files["cp037"], encoding="ascii")


@pytest.mark.slow
def test_a_guess_is_one_line_at_the_terminal(tmp_path):
    folder, path = save_with_tokenizer(tiny_model("llama"), tmp_path), written(tmp_path, SPANISH.encode("cp1252"))
    command = [sys.executable, "-m", "mxtensor", "eval", folder, "--text", path, "--windows", "1", "--length", "16"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(mx.__file__).parents[1])
    assert [line.startswith("warning: ") for line in printed.stderr.splitlines() if "is a guess" in line] == [True]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", '{"text": "one"}\n{"text": "two"}'),
        ("a.JSONL", '\ufeff\r\n{"id": 1, "Text": "one"}\r\n\r\n  \r\n{"text": null}\r\n{"content": "two"}\r\n'),
        ("no suffix", '{"text": "one"}\n{"text": ""}\n{"text": "two"}\n'),
        ("a.jsonl", '"one"\n"two"\n'),
        ("a.json", json.dumps([{"text": "one"}, {"text": "two"}], indent=2)),
    ],
)
def test_json_records(name, content, tmp_path):
    assert read_documents(written(tmp_path, content, name)) == ["one", "two"]


def test_a_line_separator_inside_a_record_does_not_split_it(tmp_path):
    assert read_documents(written(tmp_path, '{"text": "a\u2028b"}\n', "a.jsonl")) == ["a\u2028b"]


def test_chats_take_the_models_template(language_model, tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": [{"text": "yes"}]}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
        {"completion": "yes", "prompt": "hi"},
    ]
    path = written(tmp_path, "\n".join(map(json.dumps, records)), "chat.jsonl")
    assert read_documents(path, language_model[1]) == ["<user>hi<assistant>yes"] * 2 + ["hi\nyes"]
    assert read_documents(path) == ["hi\nyes"] * 3


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.mark.parametrize(
    "record, text",
    [
        ({"response": "C", "instruction": "B", "context": "A", "category": "open_qa"}, "A\nB\nC"),
        ({"id": "5a", "context": "A", "question": "B", "answers": {"text": ["C"], "answer_start": [0]}}, "A\nB\nC"),
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "A\nB\nC"),
        ({"prompt": "A", "chosen": turns("A", "B"), "rejected": turns("A", "C")}, "A\nB\nA\nC"),
        ({"system": "A", "messages": turns("B", "C")}, "A\nB\nC"),
        ({"text": "", "content": ["A", "B"], "url": "https://example.com/a"}, "A\nB"),
        ({"instruction": "A", "output": "B", "text": "# A # B"}, "# A # B"),
    ],
)
def test_all_the_text_of_usual_records_is_read(record, text, tmp_path):
    assert read_documents(written(tmp_path, json.dumps(record), "a.jsonl")) == [text]


@pytest.mark.parametrize(
    "record, field",
    [
        ({"text": "one", "body": "left out"}, "body"),
        ({"text": "one", "response": "left out"}, "response"),
        ({"text": None, "source": "left out"}, "source"),
        ({"prompt": "one", "meta": [{"notes": ["left out"]}]}, "meta.notes"),
        ({"messages": [{"role": "user", "content": "one", "reasoning": "left out"}]}, "messages.reasoning"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": "left out"}]}]}, "messages.*"),
        ({"messages": [{"role": "system", "content": "left out"}, *turns("one")]}, "messages.content"),
        ('{"text": "one", "text": "left out"}', "text #2"),
    ],
)
def test_text_that_is_not_used_is_named(record, field, language_model, tmp_path, monkeypatch):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(language_model[1], "chat_template", template)
    line = record if isinstance(record, str) else json.dumps(record)
    with pytest.warns(UserWarning, match=rf"not used, from line 2 on, in {field} \(16 characters\);") as caught:
        read_documents(written(tmp_path, f'"first"\n{line}\n{line}', "a.jsonl"), language_model[1])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n\r\n", "is empty"),
        ("a.jsonl", '{"text": " "}\n', "is empty"),
        ("a.txt", "only a few words", "too short: it has 16 tokens, and one window takes 64"),
        ("a.txt", random.Random(0).randbytes(5000), "cannot decode"),
        ("a.txt", bytes(5000), "cannot decode"),
        ("a.gz", gzip.compress(str(list(range(999))).encode()), "unpack it"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.txt", ENGLISH.encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.jsonl", '{"text": "one"}\n\n{"text": "tw', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "one"}\n{"id": 2, "body": "two"}', "line 2 has the fields id, body, but no text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_unusable_files_are_refused_with_the_cause(name, content, message, language_model, tmp_path):
    with pytest.raises(ValueError, match=message):
        calibration_batches(written(tmp_path, content, name), *language_model, length=64)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.txt"):
        with pytest.raises(ValueError, match="there is no file"):
            read_documents(path)


@pytest.mark.parametrize("numbers", [150, 5000])
def test_windows_are_seeded_distinct_pieces_from_all_over_the_file(numbers, language_model, tmp_path):
    text = " ".join(map(str, range(1000, 1000 + numbers)))
    path = written(tmp_path, text)
    first, again, other = (
        [text_of(batch) for batch in calibration_batches(path, *language_model, windows=8, length=32, seed=seed)]
        for seed in (0, 0, 1)
    )
    assert first == again != other and [len(window) for window in first] == [32] * 8
    starts = torch.tensor(sorted(map(text.index, first)))
    assert starts.diff().min() >= 32 and starts[0] < len(text) / 3 and starts[-1] > len(text) * 2 / 3
    assert text_of(evaluation_windows(path, *language_model, windows=3, length=32)) == text[:96]


def test_a_file_with_fewer_windows_gives_what_it_has(language_model, tmp_path):
    with pytest.warns(UserWarning, match="only 3 of 32 windows"):
        assert len(calibration_batches(written(tmp_path, "x" * 100), *language_model, length=32)) == 3


def test_every_window_opens_with_the_token_that_the_tokenizer_puts_first(tmp_path):
    model, tokenizer = load_language_model(save_with_tokenizer(tiny_model("llama"), tmp_path), None)
    tokenizer.bos_token = "\x01"
    processors = pytest.importorskip("tokenizers.processors")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("\x01 $A", None, [("\x01", 1)])
    for source in (written(tmp_path, "abc" * 50), "self"):
        windows = torch.cat(calibration_batches(source, model, tokenizer, windows=3, length=8))
        assert windows.shape == (3, 8) and (windows[:, 0] == 1).all() and (windows[:, 1] != 1).all()


def test_self_is_seeded_text_that_the_model_finds_likely(language_model):
    model, random_state = language_model[0], torch.get_rng_state()
    first, again, other = (
        torch.cat(calibration_batches("self", *language_model, windows=34, length=24, seed=seed)) for seed in (0, 0, 1)
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert first.shape == (34, 24) and torch.equal(first, again) and not torch.equal(first, other)
    # Text sampled from a model is on average exactly as surprising as the model expects.
    output = model(first, labels=first)
    entropy = torch.distributions.Categorical(logits=output.logits[:, :-1]).entropy().mean()
    assert output.loss.item() == pytest.approx(entropy.item(), abs=0.1)
    shuffled = first[:, torch.randperm(24)]
    assert model(shuffled, labels=shuffled).loss > output.loss + 0.3
