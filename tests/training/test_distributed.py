"""Starts two ranks once, and reports each check in ranks.py as a test."""

import json

import pytest
import torch

from mxtensor.training import combine, dispatch, local_experts
from tests.support.numerics import assert_equal
from tests.training.support import leaf

if not torch.distributed.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)

from tests.training import ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(ranks.main, (folder,), nprocs=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_match_one_process(outcomes):
    # One test, since parallel test workers would each start the ranks again.
    failures = [f"{name}:\n{error}" for outcome in outcomes for name, error in outcome.items() if error]
    assert not failures, "\n".join(failures)
    assert [list(outcome) for outcome in outcomes] == [list(ranks.CHECKS)] * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_one_process_only_sorts(compiled):
    x, choices = leaf(4, 8), torch.tensor([[2, 0], [0, 3], [3, 2], [2, 0]])

    def there_and_back(x):
        sent = dispatch(x, choices, 4)
        return sent.tokens, sent.offs, combine(sent.tokens * 3, sent)

    run = torch.compile(there_and_back, fullgraph=True, backend="aot_eager") if compiled else there_and_back
    tokens, offs, returned = run(x)
    assert local_experts(4) == range(4) and offs.tolist() == [3, 3, 6, 8]
    assert_equal(tokens, x[[0, 1, 3, 0, 2, 3, 1, 2]])
    assert_equal(returned, 3 * x[:, None].expand(4, 2, 8))
    assert_equal(torch.autograd.grad(returned.sum(), x)[0], torch.full((4, 8), 6.0))


def test_bad_routing_is_explained():
    x = leaf(2, 8)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        dispatch(x, torch.tensor([0, -1]), 2)
    with pytest.raises(ValueError, match=r"\(2, 8\) and \(3,\)"):
        dispatch(x, torch.tensor([0, 1, 1]), 2)
    with pytest.raises(TypeError, match="integer indices"):
        dispatch(x, torch.rand(2), 2)
    with pytest.raises(ValueError, match="each of the 2 dispatched"):
        combine(x[:1], dispatch(x, torch.tensor([0, 1]), 2))
