"""What a converted module keeps of each of its weights."""

from typing import NamedTuple

from torch import Tensor, nn

from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._products import grouped_among, linear_among
from mxtensor.training._recipe import Recipe


def is_dense(module: nn.Module, attribute: str) -> bool:
    return not isinstance(getattr(module, attribute), BlockScaledTensor)


class Target(NamedTuple):
    """A converted weight. It is looked up at each call, since sharding replaces parameters."""

    attribute: str
    recipe: Recipe
    peers: tuple[tuple[nn.Module, str], ...] = ()  # The weights that share its global scale.
    strict: bool = False  # Whether a product that is not reached raises, rather than warns.

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_among(x, weight, bias, self.recipe, self._peers_like(weight), self)

    def grouped_mm(self, a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
        return grouped_among(a, b, offs, self.recipe, self._peers_like(b if b.dim() == 3 else a), self)

    def _peers_like(self, weight: Tensor) -> list[Tensor]:
        """Of a part of a stack, it cannot be told which of the peers' matrices go with it."""
        peers = [getattr(module, name) for module, name in self.peers if is_dense(module, name)]
        return [peer for peer in peers if peer.shape[:-2] == weight.shape[:-2]]
