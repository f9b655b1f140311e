"""Runs PyTorch's own samples of its operators on packed tensors and on their dequantized twins.

It is a program, since importing the samples changes torch's global settings:
`python -m tests.tensor.opinfo [--share 0.1] [NAME ...]` prints each difference, and then a count.
"""

import argparse
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import mxtensor as mx
from tests.support.numerics import FORMATS, FP8_FORMATS, is_packed

# Their results are uninitialized memory.
WITHOUT_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# These address memory by strides, or their samples write to a clone, which is packed too.
MAY_REFUSE = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_", "zero_"}


class Twins:
    """A sample's arguments twice: with floating tensors packed, and with the values of those."""

    def __init__(self, sample, draw):
        leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        packable = [i for i, leaf in enumerate(leaves) if self._can_pack(leaf)]
        chosen = packable if draw.random() < 0.5 else draw.sample(packable, min(1, len(packable)))
        ours, theirs = ([self._copy(leaf) for leaf in leaves] for _ in range(2))
        for i in chosen:
            ours[i] = mx.quantize(leaves[i], draw.choice(FORMATS + FP8_FORMATS), draw.randrange(leaves[i].dim()))
            theirs[i] = ours[i].dequantize()
        self.pairs = [(ours[i], theirs[i]) for i in chosen]
        self.ours, self.theirs = tree_unflatten(ours, structure), tree_unflatten(theirs, structure)

    @staticmethod
    def _can_pack(leaf):
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        return is_dense and leaf.dtype == torch.float32 and leaf.dim() > 0

    @staticmethod
    def _copy(leaf):
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    def overwrite(self):
        for q, twin in self.pairs:
            twin.copy_(q.copy_(torch.rand(q.shape) + 1).dequantize())


def plain(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.dequantize() if is_packed(value) else value.clone().to_dense()


def assert_same(ours, theirs, values=True):
    ours, theirs = ([plain(leaf) for leaf in tree_leaves(result)] for result in (ours, theirs))
    assert len(ours) == len(theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        if not isinstance(expected, torch.Tensor | float):
            assert actual == expected
        elif values:  # Products sum in another order, and so does torch on other strides.
            torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
        else:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def call(function, arguments):
    torch.default_generator.manual_seed(0)
    return function(*arguments[0], **arguments[1])


def compare(name, function, twins):
    """Says how the call ended. It raises unless the packed tensors did as their twins, or refused to change."""
    before = [twin.clone() for _, twin in twins.pairs]
    try:
        expected = call(function, twins.theirs)
    except Exception:  # Rounding can leave a domain, and some in-place forms do not broadcast.
        return "invalid"
    now = [twin for _, twin in twins.pairs]
    changes = any(a.stride() != b.stride() or not same_values(a, b) for a, b in zip(before, now, strict=True))
    try:
        actual = call(function, twins.ours)
    except RuntimeError as error:
        if "packed tensor" not in str(error) or not (changes or name in MAY_REFUSE):
            raise
        assert all(same_values(q.dequantize(), old) for (q, _), old in zip(twins.pairs, before, strict=True))
        return "refused"
    assert_same(actual, expected, name not in WITHOUT_VALUES)
    if changes:  # A write that is not refused is rounded to the format.
        for q, twin in twins.pairs:
            twin.copy_(q.clone().copy_(twin).dequantize())
    assert_same(twins.ours, twins.theirs)
    twins.overwrite()  # What is a view of a twin must be a view of the packed tensor, and nothing else may be.
    assert_same(actual, expected, name not in WITHOUT_VALUES)
    return "equal"


def same_values(a, b):
    return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def run(op, share, counts):
    draw = random.Random(op.full_name)
    functions = {"": op.op} | ({" in place": op.inplace_variant} if op.inplace_variant else {})
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32))
    for number in sorted(draw.sample(range(len(samples)), -int(-share * len(samples) // 1))):
        for form, function in functions.items():
            for inference in (False, True):
                label = f"{op.full_name}{form}, sample {number}{', inference mode' * inference}"
                own = random.Random(label)
                with torch.inference_mode(inference and own.random() < 0.5):  # Weights are often made outside it.
                    twins = Twins(samples[number], own)
                if not twins.pairs:
                    continue
                try:
                    with torch.inference_mode(inference):
                        counts[compare(op.name, function, twins)] += 1
                except Exception as error:
                    counts["wrong"] += 1
                    print(f"{label}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the operators, and of each one's samples")
    parser.add_argument("names", nargs="*", help="operators; all by default")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = Counter()
    for op in op_db:
        chosen = op.name in options.names if options.names else random.Random(op.name).random() < options.share
        if chosen and torch.float32 in op.supported_dtypes("cpu"):
            run(op, options.share, counts)
    print(dict(counts))
    return counts["wrong"] > 0 or counts["equal"] == 0


if __name__ == "__main__":
    sys.exit(main())
