"""What the training tests share."""

from contextlib import contextmanager

import torch

from tests.support.numerics import assert_product, exact, reference_quantize, varied

PRODUCTS = ("mxtensor::product", "mxtensor::frozen_product", "mxtensor::outer_product")


def ends_of(sizes):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32)


def leaf(*shape, dtype=torch.float32):
    return varied(*shape, dtype=dtype).requires_grad_()


def step(function, operands, grad=None):
    """The output, and then the gradient of each operand."""
    out = function(*operands)
    return [out.detach(), *torch.autograd.grad(out, operands, torch.ones_like(out) if grad is None else grad)]


@contextmanager
def counted_products():
    """A list, in the end, of the quantized products that ran. Unlike a dispatch mode, a profiler lets code compile."""
    products = []
    with torch.autograd.profiler.profile() as profile:
        yield products
    products += [event.name for event in profile.function_events if event.name in PRODUCTS]


def rounded(x, axis, format="mxfp8", **options):
    return exact(reference_quantize(x.detach(), format, axis, **options))


def expected_step(a, b, grad, kept=(), format="mxfp8", gradient_format=None, **options):
    """`a @ b` and its gradients in float64, from `mxtensor.quantize` along each product's contraction."""

    def product(name, left, right, left_format, right_format):
        if name in kept:
            return exact(left) @ exact(right)
        return rounded(left, 1, left_format, **options) @ rounded(right, 0, right_format, **options)

    return [
        product("output", a, b, format, format),
        product("input_gradient", grad, b.T, gradient_format or format, format),
        product("weight_gradient", a.T, grad, format, gradient_format or format),
    ]


def assert_steps_agree(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_product(ours, theirs)
