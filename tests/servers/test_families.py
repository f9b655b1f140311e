"""Default exports of each family, in vLLM."""

import pytest

import mxtensor as mx
from tests.servers.families import tiny_family
from tests.servers.oracle import assert_served_alike

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("kind", ["llama", "phi3", "mixtral", "granitemoe", "qwen3_moe", "qwen3_next", "qwen3_5"])
def test_a_default_export_gives_the_same_logits(kind, format, vllm, tmp_path):
    tiny_family(kind).save_pretrained(tmp_path / "in")
    mx.quantize_checkpoint(tmp_path / "in", tmp_path / "out", format)
    assert_served_alike(vllm, tmp_path / "out")
