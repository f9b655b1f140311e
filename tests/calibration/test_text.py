"""Calibration text: reading files as people save them, and cutting or writing windows."""

import gzip
import json
import random

import pytest
import torch

from mxtensor._calibration.reading import read_documents
from mxtensor._calibration.text import calibration_batches, evaluation_windows
from mxtensor._cli.options import load_language_model
from tests.support.models import save_with_tokenizer, tiny_model

ENGLISH = (
    "The café by the station opens at seven.\n\nIts owner\u2019s naïve dog sleeps under the “best” table all day.\n"
)
RUSSIAN = "Вчера вечером мы долго гуляли по старому городу и говорили о книгах.\n" * 4  # noqa: RUF001
JAPANESE = "今日は朝から雨が降っていたので、家で静かに本を読んで過ごしました。\n" * 4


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
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_any_usual_encoding_and_line_ending(text, encoding, ending, tmp_path):
    pytest.importorskip("charset_normalizer")
    assert read_documents(written(tmp_path, text.replace("\n", ending).encode(encoding))) == [text]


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
        ("a.txt", RUSSIAN.encode() + b"\xff", "not valid UTF-8"),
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
