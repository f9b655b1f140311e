"""Causal self-attention of Llama's kind: with or without biases, norms on queries and keys, and rotary positions."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._compat import children_of, parameters_of
from mxtensor._extras import require
from mxtensor._ops import layers, steps
from mxtensor._runtime.base import Fusion, Unfused
from mxtensor._runtime.norm import Norm
from mxtensor._runtime.operands import input_of, linear_arguments, plain
from mxtensor._runtime.probing import Noise, StandIn, agree, attempt, has_state, twin_of

INPUTS = ("q_proj", "k_proj", "v_proj")
OUTPUT = "o_proj"
NORMS = ("q_norm", "k_norm")
CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")  # transformers 5.17 and older families have the others.
IGNORED_ARGUMENTS = ("position_ids", "use_cache")  # The probe shows that the module does not read them.
MOST_TOKENS = 512  # On longer prompts torch's attention can use the processor's bfloat16 units.


class PlainCache:
    """A cache whose `update` takes keys, values and a layer's number, and needs nothing else."""


@cache
def _transformers() -> tuple[Any, Any, tuple[type, ...]]:
    """Its table of attention functions, its own entry for "sdpa", and the caches that are plain."""
    library = require("transformers", "transformers")
    sdpa = require("transformers.integrations.sdpa_attention", "transformers").sdpa_attention_forward
    table = require("transformers.modeling_utils", "transformers").ALL_ATTENTION_FUNCTIONS
    return table, sdpa, (library.DynamicCache, library.StaticCache)


def cache_argument(module: nn.Module) -> str | None:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)


@dataclass(frozen=True)
class Attention(Fusion):
    description = "attention"
    cache_argument: str
    norm: Norm | None
    rotates: bool
    rotates_part: bool  # Whether narrower tables turn only the start of each head.

    @classmethod
    def recognize(cls, module: Any) -> Attention | None:
        children = children_of(module)
        if any(type(children.get(name)) is not nn.Linear for name in (*INPUTS, OUTPUT)):
            return None
        norms = {Norm.recognize(children[name]) for name in NORMS if _has_norm(module, name)}
        argument = cache_argument(module)
        if None in norms or len(norms) > 1 or argument is None or has_state(module, (*INPUTS, OUTPUT, *NORMS)):
            return None
        for rotates in (True, False):
            guess = cls(argument, next(iter(norms), None), rotates, rotates_part=False)
            if attempt(guess._fits, module, 0, 1) and attempt(guess._fits, module, 2, 1):
                return cls(argument, guess.norm, rotates, bool(attempt(guess._fits, module, 0, 2)))
        return None

    def _fits(self, module: Any, past: int, share: int) -> bool:
        """Probes with a prompt, or with huge values after `past` positions. One part in `share` of a head turns."""
        noise = Noise()
        tokens, size = 3, module.head_dim
        x = noise.wide(1, tokens, 8)
        draw = noise.wide if past else noise.normal
        stand_ins = {
            name: StandIn(draw(1, tokens, children_of(module)[name].out_features)) for name in (*INPUTS, OUTPUT)
        }
        norms = {name: _NormStandIn(children_of(module)[name], noise) for name in NORMS if _has_norm(module, name)}
        twin: Any = twin_of(module, **stand_ins, **norms)
        twin.config = copy.copy(module.config)
        twin.config._attn_implementation_internal = "sdpa"

        tables = noise.normal(2, 1, tokens, size // share).unbind()
        memory = _CacheStandIn(noise.normal(1, module.k_proj.out_features // size, past, size))
        mask = (noise.normal(1, 1, tokens, past + tokens) > -0.5) if past else None
        unread = dict.fromkeys(IGNORED_ARGUMENTS, object())
        given = {"position_embeddings": tables, "attention_mask": mask, self.cache_argument: memory}
        found, weights = twin.forward(hidden_states=x.clone(), **given, **unread)

        weights_of_norms = [norms[name].weight if name in norms else None for name in NORMS]
        settings = *weights_of_norms, *_NormStandIn.SETTINGS, *(tables if self.rotates else (None, None)), size
        query, *new = layers.heads_of([stand_ins[name].result for name in INPUTS], *settings)
        keys, values = (torch.cat((memory.past, each), 2) for each in new)
        attended = steps.attend(query, keys, values, mask, module.scaling)
        return (
            weights is None
            and memory.layers == [module.layer_idx]
            and all(map(agree, memory.new, new))
            and all(stand_ins[name].got(x) for name in INPUTS)
            and stand_ins[OUTPUT].got(attended)
            and agree(found, stand_ins[OUTPUT].result)
        )

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        table, sdpa, caches = _transformers()
        if len(args) > 1 or module.config._attn_implementation != "sdpa" or table["sdpa"] is not sdpa:
            raise Unfused
        children = children_of(module)
        x = input_of(children["q_proj"], args[0] if args else kwargs.pop("hidden_states", None))
        tables = kwargs.pop("position_embeddings", None)
        mask = kwargs.pop("attention_mask", None)
        memory = kwargs.pop(self.cache_argument, None)
        _check_unused(kwargs)
        if x.dim() != 3 or not (memory is None or type(memory) in caches or isinstance(memory, PlainCache)):
            raise Unfused
        *inputs, output = self.weights(module)
        settings = *self._norms(children, x), *self._tables(tables, module.head_dim), module.head_dim

        query, keys, values = layers.attention_inputs(x, *inputs, *settings)
        if memory is not None:
            keys, values = memory.update(keys, values, module.layer_idx)
        if x.is_cpu and x.shape[1] <= MOST_TOKENS and (mask is None or mask.shape[-1] == keys.shape[2]):
            return layers.attention_output(query, keys, values, mask, module.scaling, *output), None
        attended, _ = sdpa(module, query, keys, values, mask, scaling=module.scaling)
        return children[OUTPUT](attended.flatten(2)), None

    def weights(self, module: nn.Module) -> tuple[Any, ...]:
        """The arguments for the three input projections, and then one tuple for the output's."""
        query, key, value, output = (linear_arguments(children_of(module)[name]) for name in (*INPUTS, OUTPUT))
        return *query, *key, *value, output

    def _norms(self, children: dict[str, Any], x: Tensor) -> tuple[Any, ...]:
        if self.norm is None:
            return None, None, 0.0, 0
        norms = [children.get(name) for name in NORMS]
        weights = [Norm.weight(norm, x) if norm is not None and parameters_of(norm) else None for norm in norms]
        return *weights, self.norm.epsilon, self.norm.style

    def _tables(self, tables: Any, size: int) -> tuple[Any, ...]:
        if not self.rotates:
            return None, None
        if not isinstance(tables, tuple) or len(tables) != 2:
            raise Unfused
        cos, _ = map(plain, tables)
        if cos.dim() != 3 or (cos.shape[2] != size and not self.rotates_part):
            raise Unfused
        return tables


def _has_norm(module: nn.Module, name: str) -> bool:
    child = children_of(module).get(name)
    return child is not None and bool(parameters_of(child))


def _check_unused(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        if not is_off and name not in IGNORED_ARGUMENTS:
            raise Unfused


class _NormStandIn(nn.Module):
    SETTINGS = 1e-3, steps.NormStyle.NARROW_LAST

    def __init__(self, norm: Any, noise: Noise) -> None:
        super().__init__()
        self.weight = noise.normal(len(norm.weight))

    def forward(self, x: Tensor) -> Tensor:
        return steps.rms_norm(x, self.weight, *self.SETTINGS)


class _CacheStandIn:
    def __init__(self, past: Tensor) -> None:
        self.past = past
        self.layers: list[int] = []
        self.new: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, layer: int, *others: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.layers.append(layer)
        self.new = keys, values
        return tuple(torch.cat((self.past, each), 2) for each in self.new)
