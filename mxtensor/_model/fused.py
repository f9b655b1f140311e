"""The layers that servers run as one product."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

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
