"""Our tables keep up with the source of vLLM and SGLang."""

import re
from functools import cache

import pytest
import torch

from mxtensor._checkpoint.servers import layers, sglang, vllm
from mxtensor._model.fused import fused_sets
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.plan import Request, plan
from tests.servers import source
from tests.support.architectures import listed, tiny_config

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

BUILDS = {"vllm": vllm.BUILDS, "sglang": sglang.BUILDS}
NEVER_PACKED = re.compile(r"conv1d$|\.bias$|_padding$")
# Sets that need no line in our table.
EXPLAINED = {
    ("attention.attention.query", "attention.attention.key", "attention.attention.value")
    + ("attention.q_proj", "attention.k_proj", "attention.v_proj"): "two spellings of one set",
    ("fc1", "fc3"): "our table has them under their `mlp`",
    ("q", "k", "v"): "our table has them under their `attn`",
    ("f_b_proj", "g_b_proj"): "fused only where they are dense",
    ("w2", "w1"): "the first Qwen, which transformers has no class for, and where others' w2 is the down projection",
}


@pytest.fixture(scope="module", params=BUILDS)
def server(request, environment):
    return source.Source(next(environment.glob(f"lib/*/site-packages/{request.param}")))


@cache
def skeleton(name):
    """Of a model class, if transformers has it and it can be made tiny."""
    model_class = getattr(transformers, name, None)
    if model_class is None or model_class.config_class.model_type not in {kind for _, kind in listed()}:
        return None
    with torch.device("meta"):
        return ModelMap(model_class(tiny_config(model_class.config_class.model_type)))


def shared_models(server):
    """The family, our map of it and the server's files, for each class that both know."""
    found = [(name, skeleton(name), files) for name, files in server.architectures().items()]
    found = [(layers.TASK.sub("", name), names, files) for name, names, files in found if names]
    assert len(found) > 50
    return found


def test_every_fused_set_is_one_of_ours(server):
    sets = {tuple(name for name in each if not NEVER_PACKED.search(name)) for each in server.fused_sets()}
    assert {("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z")} <= sets
    assert {each for each in sets if len(fused_sets(f"block.{name}" for name in each)) > 1} - EXPLAINED.keys() == set()


def test_experts_have_the_names_that_each_loader_asks_for(server):
    written, asked = {}, {}
    for family, names, files in shared_models(server):
        stack = next((name for name in names.weights if name.endswith("experts.gate_up_proj")), None)
        wanted = set().union(*map(source.expert_names, files))
        if stack and wanted and family not in ("GptOss", "DeepseekV4"):  # Their loaders rename experts beforehand.
            stored = next(iter(names.host.as_stored({stack: names.tensors[stack]})))
            block = re.sub(r"(\.\d+\.\w+\.weight|\.\w+)$", "", stored)
            written[family] = names.expert_layers(f"{block}.gate_up_proj", stack)[1][0]
            asked[family] = wanted
    assert {"w1", "gate_proj"} == set(written.values())
    assert {family: name for family, name in written.items() if name not in asked[family]} == {}


def test_layers_that_it_builds_dense_stay_dense_or_are_refused(server):
    refused = BUILDS[server.package.name].dense_layers
    missed, seen = {}, set()
    for family, names, files in shared_models(server):
        dense = set.intersection(*map(source.dense_layers, files))
        seen |= dense
        for job in plan(names.model, Request("nvfp4", None, None, None, "rtn", None)).jobs:
            if job.name.split(".")[-2] in dense and not re.search(refused.get(family, "^$"), job.name):
                missed[family] = job.name
    assert {"gate", "shared_expert_gate"} <= seen
    assert missed == {}


def test_heads_that_it_builds_dense_are_listed(server):
    classes = set(dir(transformers))
    known = {name: files for name, files in server.architectures().items() if name in classes}
    dense = {layers.TASK.sub("", name) for name, files in known.items() if all(map(source.has_dense_head, files))}
    assert dense == set(BUILDS[server.package.name].dense_heads)


def test_sglang_finds_mxfp4_experts_only_in_the_listed_families(environment):
    models = source.Source(next(environment.glob("lib/*/site-packages/sglang")))
    finding = re.compile(r"resolve_expert_param_name|serves_fused_mxfp4=False|remap_weight_packed")
    asked = {*sglang.MXFP4_EXPERTS, "Qwen3Moe", "Qwen3Next", "Mixtral", "Glm4Moe", "Llama4"}
    classes = [name for name in models.architectures() if layers.TASK.sub("", name) in asked]
    families = {layers.TASK.sub("", name) for name in classes if finding.search(models.loader(name))}
    assert families == set(sglang.MXFP4_EXPERTS)
