"""The operators that the C++ core serves without Python, against the usual ones."""

from functools import partial

import pytest
import torch

import mxtensor as mx
from mxtensor._backends.cpu import operators
from mxtensor._ops import quick
from mxtensor.training import Recipe, convert, grouped_mm, linear
from tests.runtime.support import our_python_calls
from tests.support.numerics import DTYPES, assert_equal, varied
from tests.support.spies import OperatorCalls
from tests.training.support import ends_of, leaf, step
from tests.training.test_fusion import Joined, Mlp

pytestmark = pytest.mark.skipif(not operators.are_enabled(), reason="needs the C++ core")
RECIPES = ["mxfp8", "mxfp4", "nvfp4", Recipe(gradient_format="mxfp8_e5m2", scale_rule="floor", recast_weights=True)]


def assert_quick_equals_usual(function, operands):
    torch.manual_seed(1)
    with OperatorCalls() as calls:
        expected = step(function, operands)
    torch.manual_seed(1)
    with our_python_calls() as entered:
        actual = step(function, operands)
    assert calls.counts["dual_cast"] and not {"_run_cast", "_outer_product", "_product_fields"} & {*entered}
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_products_change_no_bit(recipe, seed):
    torch.manual_seed(seed)
    tokens, inputs, outputs = (int(torch.randint(2, 90, ())) if (seed + i) % 4 else 1 for i in range(3))
    values = partial(leaf, dtype=DTYPES[seed % 3])
    offsets = torch.randint(tokens + 1, (1 + seed % 3,), dtype=torch.int32).sort().values
    grouped = partial(grouped_mm, offs=offsets, recipe=recipe)
    x = values(inputs, tokens).T if seed % 2 else values(tokens, inputs)
    assert_quick_equals_usual(partial(linear, recipe=recipe), [x, values(outputs, inputs), values(outputs)])
    assert_quick_equals_usual(grouped, [x, values(len(offsets), inputs, outputs)])
    assert_quick_equals_usual(grouped, [x.T, values(tokens, outputs)])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("module", [Mlp, Joined])
def test_gated_casts_change_no_bit(module, recipe):
    model = module()
    convert(model, recipe)
    assert_quick_equals_usual(lambda x, *_: model(x), [leaf(50, 40), *model.parameters()])


def test_a_forbidden_core_is_not_used():
    with mx.use_backends("reference"), our_python_calls() as entered:
        linear(varied(4, 8), varied(8, 8))
    assert entered.count("_run_cast") == 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({0: torch.ones(4, 8, dtype=torch.int32)}, "must be float32"),
        ({1: ends_of([3, 3])}, "past the 4"),
        ({4: torch.ones(3, dtype=torch.int32)}, "seeds"),
        ({5: quick.FORMAT_CODES["nvfp4"]}, "global scale"),
        ({11: 8}, "aligned"),
        ({12: torch.ones(4, 9)}, "shape"),
        ({12: torch.ones(4, 8), 14: 1}, "gradient"),
    ],
)
def test_operands_that_do_not_fit_reach_no_kernel(changes, words):
    arguments = torch.ones(4, 8), ends_of([1, 3]), None, None, None, quick.FORMAT_CODES["mxfp8"], 1, 1, 1, 0, 0, 16
    with pytest.raises(RuntimeError, match=words):
        quick.cast(*(changes.get(place, each) for place, each in enumerate(arguments + quick.NOT_GATED)))
