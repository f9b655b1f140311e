"""Windows of tokens to calibrate or evaluate a language model on: from a file, or written by the model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxtensor._progress import progress
from mxtensor._quantization.calibration.observer import quick_products
from mxtensor._quantization.calibration.reading import read_documents
from mxtensor._quantization.calibration.running import evaluating

SELF = "self"
# Of a long file, only as much is tokenized as the windows need: this many characters a token, at first.
CHARACTERS_PER_TOKEN = 8
SEQUENCES_AT_ONCE = 32
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By version of transformers and kind of model.


def calibration_batches(
    source: str | Path,
    model: Any,
    tokenizer: Any,
    *,
    windows: int = 32,
    length: int = 512,
    seed: int = 0,
    encoding: str | None = None,
) -> list[Tensor]:
    """Batches of one window each, from all over a text or JSON Lines file, or for "self" sampled from the model."""
    length = _checked_length(model, windows, length)
    generator = torch.Generator().manual_seed(seed)
    if source == SELF:
        return list(_generate(model, tokenizer, windows, length, generator)[:, None])
    text = _joined(source, tokenizer, encoding)
    # One window from each of equal parts, so that none overlap. A part too short for one ends this shortcut.
    part, span = len(text) // windows, length * CHARACTERS_PER_TOKEN
    starts = [
        index * part + int(torch.randint(max(part - span, 1), (), generator=generator)) for index in range(windows)
    ]
    samples = [_tokens(tokenizer, text[start : start + span])[1:] for start in starts] if part >= span else [[]]
    if min(map(len, samples)) >= length:
        chosen = torch.tensor([sample[:length] for sample in samples])
    else:
        available = _cut(_tokens(tokenizer, text), length, source)
        chosen = available[torch.randperm(len(available), generator=generator)[:windows]]
    return list(_finished(chosen, model, tokenizer, windows, source)[:, None])


def evaluation_windows(
    source: str | Path,
    model: Any,
    tokenizer: Any,
    *,
    windows: int,
    length: int,
    seed: int = 1,
    encoding: str | None = None,
) -> Tensor:
    """A file's first windows, or for "self" ones sampled from the model, by default not those of calibration."""
    length = _checked_length(model, windows, length)
    if source == SELF:
        return _generate(model, tokenizer, windows, length, torch.Generator().manual_seed(seed))
    text = _joined(source, tokenizer, encoding)
    size = windows * length * CHARACTERS_PER_TOKEN
    # One window more is asked for, since the cut may have split the last word.
    while len(tokens := _tokens(tokenizer, text[:size])) <= (windows + 1) * length and size < len(text):
        size *= 2
    return _finished(_cut(tokens, length, source)[:windows], model, tokenizer, windows, source)


def _checked_length(model: Any, windows: int, length: int) -> int:
    if windows < 1 or length < 2:
        raise ValueError(f"give at least one window of at least two tokens, not {windows} of {length}")
    return min(length, getattr(getattr(model, "config", None), "max_position_embeddings", None) or length)


def _joined(source: str | Path, tokenizer: Any, encoding: str | None) -> str:
    return "\n\n".join(read_documents(source, tokenizer, encoding))


def _tokens(tokenizer: Any, text: str) -> list[int]:
    # JSON can spell half a surrogate pair, which tokenizers reject.
    text = text.encode("utf-8", "replace").decode("utf-8")
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _cut(tokens: list[int], length: int, source: str | Path) -> Tensor:
    if len(tokens) < length:
        raise ValueError(f"{source} is too short: it has {len(tokens)} tokens, and one window takes {length}; add text")
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def _finished(chosen: Tensor, model: Any, tokenizer: Any, wanted: int, source: str | Path) -> Tensor:
    """Starts each window as the tokenizer starts a text: a model trained with a first token goes wrong without it."""
    if len(chosen) < wanted:
        warnings.warn(
            f"{source} fills only {len(chosen)} of {wanted} windows of {chosen.shape[1]} tokens", stacklevel=3
        )
    if (first := _first_token(tokenizer)) is not None:
        chosen = torch.cat([torch.full_like(chosen[:, :1], first), chosen[:, :-1]], 1)
    if model is not None and chosen.max() >= (known := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(
            f"the tokenizer gave token {int(chosen.max())}, but the model has {known}; use its own tokenizer"
        )
    return chosen


def _first_token(tokenizer: Any) -> int | None:
    first = tokenizer.bos_token_id
    return first if first is not None and tokenizer("a")["input_ids"][:1] == [first] else None


def _generate(model: Any, tokenizer: Any, windows: int, length: int, generator: torch.Generator) -> Tensor:
    """Samples at temperature 1 from random first words, which spreads the windows over many topics."""
    special = set(tokenizer.all_special_ids)
    vocabulary = range(min(len(tokenizer), model.get_input_embeddings().weight.shape[0]))
    ordinary = torch.tensor([token for token in vocabulary if token not in special])
    if len(ordinary) == 0:
        raise ValueError("the tokenizer has only special tokens; check that the model has its tokenizer files")
    prompts = ordinary[torch.randint(len(ordinary), (windows, 1), generator=generator)]
    if (first := _first_token(tokenizer)) is not None:
        prompts = torch.cat([torch.full_like(prompts, first), prompts], 1)
    with evaluating(model), quick_products():
        return torch.cat([_continue(model, some, length, generator) for some in prompts.split(SEQUENCES_AT_ONCE)])


def _continue(model: Any, tokens: Tensor, length: int, generator: torch.Generator) -> Tensor:
    # `model.generate` would take penalties, stopping rules and its randomness from outside.
    memory: dict[str, Any] = {}
    for _ in progress(range(tokens.shape[1], length), "writing", "token"):
        unseen = tokens[:, -1:] if memory else tokens
        output = model(input_ids=unseen.to(model.device), use_cache=True, **memory)
        cumulative = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        draws = torch.rand(len(tokens), 1, generator=generator).to(cumulative.device) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1).cpu()
        tokens = torch.cat([tokens, chosen], 1)
        memory = {name: value for name, value in output.items() if name in CACHE_NAMES}
    return tokens
