"""A checkpoint's model, whose blocks have their weights only while they are wanted."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._checkpoint.fitting import Loader, checked_loaders, fitted
from mxtensor._checkpoint.loading import restore_ties, skeleton_to_fill
from mxtensor._checkpoint.placement import Placement, wanted_dtypes
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.block import all_parameters, weights_inside
from mxtensor._quantization.calibration.running import substituted
from mxtensor._tensor import BlockScaledTensor


class PagedModel:
    """What lies outside the blocks is read at once. A block's parameters are on the meta device until it is held.

    Args:
        source: The checkpoint.
        blocks: The blocks' names.
        rounded: The names of the weights that are to be rounded. They are decoded if the source has them packed.
        device: Where everything goes. Of several, as `mxtensor.load` takes them, the first is used.
    """

    def __init__(self, source: Checkpoint, blocks: Sequence[str], rounded: Collection[str], device: Any) -> None:
        self._source = source
        self._rounded = rounded
        self.model = skeleton_to_fill(source, None, None).eval()
        self._names = ModelMap(self.model)
        self._dtypes = wanted_dtypes(self._names, None)
        loaders = checked_loaders(source, self._names, [])
        devices = Placement.of(device, self._names, loaders, self._dtypes).devices
        self.device = torch.device(next(iter(devices.values()), "cpu"))
        self._untied = {weight.name: weight for weight in all_parameters(self.model) if len(weight.uses) == 1}
        self.blocks = [self.model.get_submodule(name) for name in blocks]
        self._loaders: dict[nn.Module, list[Loader]] = {block: [] for block in self.blocks}
        self._held: set[nn.Module] = set()
        self._read_the_rest(loaders)

    def _read_the_rest(self, loaders: Iterable[Loader]) -> None:
        parameters = list(self._untied.values())
        homes = {weight.name: block for block in self._loaders for weight in weights_inside(block, parameters)}
        tensors: dict[str, Tensor] = {}
        absent: list[Tensor] = []
        for loader in loaders:
            made = loader.describe()
            home, *others = {homes.get(name) for name in made}
            if home is None or others:
                tensors |= self._read(loader)
            else:
                self._loaders[home].append(loader)
                absent += [self._names.tensors[name] for name in made]
        restore_ties(tensors, self._names)
        self.model.load_state_dict(tensors, strict=False, assign=True)
        self._names.host.finish_loading([*tensors.values(), *absent], self.device)
        if self._names.host.library == "transformers" and self.model.can_generate():  # type: ignore[operator]
            self.model.generation_config = self._source.generation_config()

    def _read(self, loader: Loader) -> dict[str, Tensor]:
        with self._source.watch.unchanged():
            tensors = loader.read()
        return {name: self._fitted(name, tensor) for name, tensor in tensors.items()}

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        wanted = self._names.tensors[name]
        tensor = fitted(name, tensor, wanted, self._dtypes[name], self.device)
        if name in self._rounded:
            tensor = tensor.dequantize().contiguous() if isinstance(tensor, BlockScaledTensor) else tensor
            if not all(bound.isfinite() for bound in (tensor.aminmax() if tensor.numel() else ())):
                raise ValueError(f"{name} holds NaN or infinity; repair the weight, or leave it dense with exclude")
        if not isinstance(wanted, nn.Parameter):
            return tensor
        return nn.Parameter(tensor, wanted.requires_grad and not isinstance(tensor, BlockScaledTensor))

    @contextmanager
    def holding(self, block: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            if block not in self._held:
                self._held.add(block)
                stack.callback(self._held.remove, block)
                for loader in self._loaders[block]:
                    with torch.inference_mode(False):
                        read = [(self._untied[name], tensor) for name, tensor in self._read(loader).items()]
                    stack.enter_context(substituted(read))
            yield

    @contextmanager
    def holding_all(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._loaders:
                stack.enter_context(self.holding(block))
            yield

    @contextmanager
    def whole_once_run(self, announce: Callable[[], object]) -> Iterator[None]:
        """For code that may run the model, as often as it likes, or may only look at it."""
        with ExitStack() as stack:

            def load(*unused: Any) -> None:
                if len(self._held) < len(self._loaders):
                    announce()
                    stack.enter_context(self.holding_all())

            for module in self.model.modules():
                if any(parameter.is_meta for parameter in module.parameters()):
                    stack.enter_context(module.register_forward_pre_hook(load))
            yield
