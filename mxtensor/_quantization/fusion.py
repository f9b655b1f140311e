"""The layers that servers run as one product, and the one NVFP4 global scale that each such set needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import E4M3
from mxtensor._layouts import CANONICAL
from mxtensor._model.weights import Weight
from mxtensor._ops import casts
from mxtensor._tensor import BlockScaledTensor

SPARE_RANGE = 16  # A packed weight keeps a global scale that is up to this many times larger than it needs.
# From vLLM's `packed_modules_mapping` tables and weight loaders, in the names of both checkpoints and transformers.
# Each line lists the ends of layers' names. A model has only some of a line; to share a scale needlessly costs little.
FUSED_LAYERS = tuple(
    line.split()
    for line in (
        # Attention, with the gates and indexers that read the same input.
        "q_proj k_proj v_proj b_proj f_a_proj forget_gate.f_a_proj g_proj g_a_proj r_proj o_gate_proj output_gate_proj",
        "q_proj index_q_proj index_k_proj indexer.q_proj indexer.k_proj",
        "self_attn.q_proj self_attn.gate_proj",
        "q_proj.linear k_proj.linear v_proj.linear relative_position_bias.linear",
        "query key value",
        "query_net key_net value_net",
        "key_proj value_proj",
        "attn.q attn.k attn.v",
        "linear_q linear_k linear_v",
        "to_q to_k to_v",
        "wq wk wv",
        "wq_du wk_dv wv_dv wr_du",
        # Latent and sparse attention.
        "q_a_proj kv_a_proj_with_mqa kv_proj g_proj",
        "wq_a wkv wgate",
        "kv_proj gate_proj",
        "wk weights_proj",
        "key_value_projection key_gate_projection",
        # Gated delta nets and hyper-connections.
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "input_mix_weight_down block_inject_weight",
        # Gated MLPs.
        "gate_proj up_proj dense_h_to_4h",
        "mlp.linear_gate mlp.up_proj",
        "shared_experts.linear_gate shared_experts.up_proj",
        "w1 w3",
        "mlp.fc1 mlp.fc3",
        "c_fc_0 c_fc_1",
    )
)
_LINES_OF = {
    end: [index for index, line in enumerate(FUSED_LAYERS) if end in line] for line in FUSED_LAYERS for end in line
}


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """Divides weights, by name, into the sets that servers fuse. Any other weight is a set of its own."""
    order = {name: position for position, name in enumerate(names)}
    sets = {name: [name] for name in order}
    first_member: dict[tuple[str, int], str] = {}
    for name in order:
        for place in _places(name):
            other = first_member.setdefault(place, name)
            if sets[other] is not sets[name]:
                merged = sorted(sets[other] + sets[name], key=order.__getitem__)
                sets.update(dict.fromkeys(merged, merged))
    return [members for name, members in sets.items() if members[0] == name]


def _places(name: str) -> list[tuple[str, int]]:
    """Each line of the table that a weight is in, with the module below which that line applies."""
    parts = name.removesuffix(".weight").split(".")
    return [
        (".".join(parts[:-depth]), line) for depth in (1, 2) for line in _LINES_OF.get(".".join(parts[-depth:]), ())
    ]


def fused_keys(names: Iterable[str]) -> dict[str, str]:
    """For each weight, the first name of its set."""
    return {name: members[0] for members in fused_sets(names) for name in members}


def sharing_sets(shapes: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """The sets that share global scales: matrices, or stacks of equally many, which share expert by expert."""
    sets: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, key in fused_keys(shapes).items():
        sets.setdefault((key, tuple(shapes[name][:-2])), []).append(name)
    return list(sets.values())


def shared_global_scale(tensors: Sequence[Tensor], rule: str | None = None) -> Tensor | None:
    """One for each matrix that covers all these tensors, of which some may be packed already."""
    tensors = [tensor.detach() for tensor in tensors if tensor.numel() and not tensor.is_meta]
    packed = [tensor for tensor in tensors if isinstance(tensor, BlockScaledTensor)]
    maxima = [_per_matrix(casts.row_maxima(tensor)) for tensor in tensors if not isinstance(tensor, BlockScaledTensor)]
    return covering_scale(maxima, packed, rule) if tensors else None


def covering_scale(maxima: Sequence[Tensor], packed: Sequence[BlockScaledTensor], rule: str | None) -> Tensor:
    """The global scale for new values up to `maxima`, and for weights that are `packed` already.

    Theirs changes only by a power of two, so that they need no rounding again, and only if it is far from fitting.
    """
    if not packed:
        return global_scale_for(_largest(maxima), rule)
    base = _largest([_per_matrix(q._global_scale) for q in packed])  # type: ignore[arg-type]
    if not maxima:
        return base
    in_use = _largest([_per_matrix(_block_scales(q)) for q in packed]) / E4M3.max
    needed = global_scale_for(_largest(maxima), rule).double() / base
    factor = torch.maximum(needed, (in_use * SPARE_RANGE).clamp(max=1)).log2().ceil().exp2()
    return torch.where(_largest(maxima) > 0, (base * factor).float(), base)


def _per_matrix(values: Tensor) -> Tensor:
    return values.amax((-2, -1), keepdim=True).cpu()


def _largest(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).amax(0)


def _block_scales(q: BlockScaledTensor) -> Tensor:
    return q._arranged(CANONICAL)._scale.view(E4M3.dtype).float()


def with_global_scale(q: BlockScaledTensor, scale: Tensor) -> BlockScaledTensor:
    """The same values under another global scale, or `q` itself if its block scales cannot follow exactly."""
    if q._global_scale is None or not q.numel() or q.is_meta:
        return q
    new = scale.to(q.device).expand_as(q._global_scale).contiguous()
    ratio = q._global_scale.double() / new
    if (ratio == 1).all() or (torch.frexp(ratio).mantissa != 0.5).any():
        return q
    wanted = _block_scales(q) * ratio.float()
    codes = wanted.to(E4M3.dtype)
    if not torch.equal(codes.float(), wanted):
        return q
    return q._replace(q._parts._replace(scale=codes.view(torch.uint8), global_scale=new), layout=CANONICAL)


def is_two_level(tensor: Tensor) -> bool:
    """Whether it is a packed matrix, or a stack of them, with global scales."""
    return isinstance(tensor, BlockScaledTensor) and tensor.format.has_global_scale and tensor.axis >= tensor.dim() - 2


def move_to_global_scale(weights: Iterable[Weight], scale: Tensor) -> None:
    for weight in weights:
        if isinstance(weight.tensor, BlockScaledTensor):
            old = weight.tensor.detach()
            if (new := with_global_scale(old, scale)) is not old:  # type: ignore[arg-type]
                weight.replace(new)
