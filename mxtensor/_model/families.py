"""The one table of facts about families of models. It is consulted only for what a model cannot say of itself."""

import re

# Roles.
HEAD_NAMES = {"lm_head", "embed_out", "output_layer"}
TOP_LEVEL_HEAD_NAMES = {"head", "output", "classifier", "score", "heads.head"}
TASK_HEAD = re.compile(r"(pre_)?classifier|qa_outputs|score|(\w+_)?head")  # Among a model's own children.
TASK_HEAD_CLASS = re.compile(r"sentence_transformers\..*\.Dense")  # The library saves it by itself, as dense.
# These two are searched in a module's name and class, with a space between.
ROUTER = re.compile(r"^(\w+_)?router(_\w+)? |Router$")
MIXER = re.compile(r"attn|[aA]ttention|Mixer$")
# Routers, if there are experts beside them.
GATE_NAMES = {"gate", "router", "gating", "wg", "shared_expert_gate", "moe_gate", "gating_network", "gate_network"}
ADAPTER = re.compile(r"lora(_\w+)?|modules_to_save")
FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
EMBEDDING = re.compile(r"(^|_)(emb|embed|embeds|embedding|embeddings)(_|$)|^(wte|wpe|shared)$|attention_bias$")
INPUTS_FIRST_CLASSES = {"Conv1D"}  # Linear layers whose weight is (in, out), as in GPT-2.

# Language models that see or hear.
LANGUAGE_NAMES = {"language_model", "llm", "embed_tokens", "tok_embeddings", "wte", *HEAD_NAMES}
TOKEN_TABLE = re.compile(r"embed_tokens|(tok_|word_)?embeddings|wte|embed_in|shared")
SENSE = re.compile(r"vision|visual|image|video|audio|speech|sound|acoustic|codec|^vq|^vit|perceiver|qformer|tokenizer")
TOWER = re.compile(
    r"visual|vpm|apm|vit|vq_?model|(image|audio)_embed"
    r"|(vision|visual|image|video|audio|speech|sound)_(tower|model|encoder|backbone|tokenizer)"
)
PROJECTOR = re.compile(
    r"projector|connector|resampler|aligner|merger|^mlp1$|^mm_|modal|(^|_)(vision|visual|image|video|audio|vit)(_|$)"
)
FLATTENED_TOWER = re.compile(r"^(model\.)?vision_tower\.(?!vision_model\.)")
FLATTENED_TOWER_CLASSES = {"CLIPVisionModel", "SiglipVisionModel"}

# Experts.
EXPERTS = re.compile("expert|grouped|moe( |$)", re.IGNORECASE)  # In a stack's module's name, class, or own name.
STORED_EXPERTS = re.compile(r"expert|moe\b")  # In a path, where there is no class to go by.
EXPERT_OUTPUT = re.compile("down|w2|out")  # The stack that maps back to the model's width.
# Where each expert is a module of its own. The `w1` of a shared expert is a layer, and no number.
EXPERT_NUMBER = re.compile(r"(?<=experts\.)(?!w[123]\.)[a-z_]*\d+(?=\.)")
GROUPED_CALL = re.compile("grouped_mm(?!_can_dispatch)")  # Every transformers model has a method of that other name.
# The layers that a stack holds for each expert: their usual names, and then Mixtral's.
EXPERT_LAYERS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
# What configurations call the number of experts that a token goes to.
ROUTE_NAMES = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts", "num_selected_experts")

# gpt-oss, which has a layout of its own.
GPT_OSS_TYPE = "gpt_oss"
GPT_OSS_EXPERTS = (".mlp.experts.gate_up_proj", ".mlp.experts.down_proj")
GPT_OSS_DENSE = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")

# Older checkpoints hold buffers that models now compute.
OBSOLETE = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(k|v|q|prob)_scale$", r"\.attn\.(masked_)?bias$")

# The layers that servers run as one product.
# From vLLM's and SGLang's `packed_modules_mapping` tables and loaders, in the names of checkpoints and transformers.
# Each line lists the ends of layers' names. A model has only some of a line; to share a scale needlessly costs little.
FUSED_LAYERS = tuple(
    line.split()
    for line in (
        # Attention, with the gates and indexers that read the same input.
        "q_proj k_proj v_proj b_proj f_a_proj forget_gate.f_a_proj g_proj g_a_proj r_proj o_gate_proj output_gate_proj",
        "q_proj a_proj f_proj",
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


def without_expert_number(name: str) -> str:
    """The name with a star for its expert, where each expert is a module of its own."""
    return EXPERT_NUMBER.sub("*", name)
