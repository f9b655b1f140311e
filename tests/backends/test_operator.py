"""The product operator's schema, which compilers call and exported programs store."""

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._ops import product
from tests.support.numerics import assert_product, exact, varied

STORED_FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4"]
STORED_FORMATS += ["fp8", "fp8_tensor", "fp8_block"]


def test_the_schema_has_only_types_that_a_compiler_passes_without_python():
    types = {str(argument.real_type) for argument in product.product._schema.arguments}
    assert types <= {"Tensor", "Optional[Tensor]", "int", "float", "bool", "ScalarType"}


def test_stored_codes_keep_their_meaning():
    for code, name in enumerate(STORED_FORMATS, 1):
        assert product.kind_code(name, "canonical", None, False) == code
        assert product.kind_code("mxfp8", "swizzled", name, True) == 0x1000101 | code << 16


@pytest.mark.parametrize("kind", [0, 200, 0x6401, 0xC80001, 0x2000001, -1])
def test_a_code_of_a_later_version_asks_for_an_upgrade(kind):
    arguments = product.arguments_of(
        Product(varied(2, 32), mx.quantize(varied(4, 32), "mxfp8")._packed, Epilogue(torch.float32))
    )
    with pytest.raises(ValueError, match="upgrade"):
        product.product(*arguments[:8], kind, *arguments[9:])


@pytest.mark.parametrize("across", [False, True])
def test_the_released_schema_computes_and_differentiates(across):
    q = mx.quantize(varied(40, 70), "nvfp4")
    weight = exact(q) if across else exact(q).T
    x, bias = varied(3, len(weight)).requires_grad_(), varied(weight.shape[1]).requires_grad_()
    operands = x, None, None, *q._packed[:3], bias, None
    out = torch.ops.mxtensor.product.default(*operands, None, "nvfp4", "canonical", 70, across, x.dtype, 2.0, -3.0)
    expected = 2 * x.double() @ weight - 3 * bias.double()
    assert_product(out, expected)
    for gradients in zip(*(torch.autograd.grad(y.square().sum(), (x, bias)) for y in (out, expected)), strict=True):
        assert_product(*gradients)


def test_rows_that_fit_only_the_padding_are_refused():
    q = mx.quantize(varied(4, 70), "mxfp4")
    F.linear(varied(2, 70), q)
    for length in (69, 96):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(varied(2, length), q)


def test_the_length_of_a_packed_left_operand_stays_dynamic():
    def multiply(a, b):
        return F.linear(mx.quantize(a, "mxfp8"), mx.quantize(b, "mxfp8"))

    torch._dynamo.reset()
    compiled = torch.compile(multiply, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (70, 75, 101):
        a, b = varied(5, length), varied(9, length)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(compiled(a, b), multiply(a, b))
