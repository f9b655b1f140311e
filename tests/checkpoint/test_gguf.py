import pytest
import torch

import mxtensor as mx
from mxtensor._tensor import with_activations
from mxtensor.integrations.gguf import add_tensor, read_tensors
from tests.support.numerics import assert_equal, assert_same_bytes, varied

gguf = pytest.importorskip("gguf")


def write(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(128,), (5, 192), (3, 4, 64)])
def test_the_gguf_package_decodes_our_tensors(format, shape, tmp_path):
    q = mx.quantize(varied(*shape), format)
    path = write(tmp_path / "a.gguf", lambda writer: add_tensor(writer, "blk.0.ffn_up.weight", q))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weight = stored["blk.0.ffn_up.weight"]
    values = torch.tensor(gguf.dequantize(weight.data, weight.tensor_type))
    if format == "nvfp4":
        values *= torch.tensor(stored["blk.0.ffn_up.scale"].data).reshape(q.global_scale.shape)
    assert_equal(values, q.dequantize())
    back = read_tensors(path)
    assert list(back) == ["blk.0.ffn_up.weight"]
    assert_same_bytes(back["blk.0.ffn_up.weight"], q)


def test_we_read_what_the_gguf_package_quantizes(tmp_path):
    x, kinds = varied(6, 96).numpy(), [gguf.GGMLQuantizationType[name] for name in ("MXFP4", "Q8_0", "BF16", "F16")]

    def fill(writer):
        for kind in kinds:
            writer.add_tensor(kind.name, gguf.quantize(x, kind), raw_dtype=kind)

    tensors = read_tensors(write(tmp_path / "a.gguf", fill))
    assert tensors["MXFP4"].format == "mxfp4"
    for kind in kinds:
        assert_equal(tensors[kind.name].float() + 0, torch.tensor(gguf.dequantize(gguf.quantize(x, kind), kind)))


def test_static_input_scales_are_kept(tmp_path):
    q = with_activations(mx.quantize(varied(2, 4, 64), "nvfp4"), "nvfp4", torch.tensor([0.5, 0.1]))
    back = read_tensors(write(tmp_path / "a.gguf", lambda writer: add_tensor(writer, "w.weight", q)))["w.weight"]
    assert back.activations == "nvfp4"
    assert_equal(back._input_scale, q._input_scale)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mxfp8",), "holds mxfp4 and nvfp4, but w is mxfp8"),
        (("nvfp4", 0), "along the last axis"),
        (("nvfp4", 1, None, "row"), "varies by row"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        add_tensor(None, "w", mx.quantize(varied(64, 64), *arguments))


def test_a_truncated_file_is_named(tmp_path):
    path = write(tmp_path / "a.gguf", lambda writer: add_tensor(writer, "w", mx.quantize(varied(8, 64), "mxfp4")))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.gguf is not a whole GGUF file"):
        read_tensors(path)
