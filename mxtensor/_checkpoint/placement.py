"""The dtype and the device that each tensor of a loading model gets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._checkpoint.fitting import Loader
from mxtensor._extras import require
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.running import substituted

Device = torch.device | str | int
DeviceMap = Device | Mapping[str, Device]
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def wanted_dtypes(names: ModelMap, dtype: torch.dtype | None, only: Iterable[str] = ()) -> dict[str, torch.dtype]:
    """`dtype`, or else the model's own, except where the model asks for more precision."""
    precise = {re.compile(pattern.replace("*", ".*")): kept for pattern, kept in names.host.kept_dtypes(dtype).items()}

    def wanted(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        return next((kept for pattern, kept in precise.items() if pattern.search(name)), dtype or tensor.dtype)

    tensors = {name: names.tensors[name] for name in only or names.tensors}
    return {name: wanted(name, tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def check_not_on_disk(device_map: object) -> None:
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError("packed weights cannot be offloaded to disk; map them to the CPU")


class Placement(NamedTuple):
    devices: Mapping[str, Device]  # By module, as accelerate has it. If it is empty, tensors go where the model's are.

    @staticmethod
    def of(
        given: DeviceMap | None, names: ModelMap, loaders: Iterable[Loader], dtypes: Mapping[str, torch.dtype]
    ) -> Placement:
        if given is None:
            return Placement({})
        if given in STRATEGIES:
            given = _inferred(str(given), names, loaders, dtypes)
        placement = Placement(given if isinstance(given, Mapping) else {"": given})
        check_not_on_disk(placement.devices)
        for device in placement.devices.values():
            try:
                torch.device(device if isinstance(device, str) else "cpu")
            except RuntimeError:
                raise ValueError(f"{device!r} is no device, and none of {', '.join(STRATEGIES)}") from None
        if name := next((name for name in names.tensors if placement._listed(name) is None), None):
            raise ValueError(f"the device_map gives no device for {name}; add it, or a module above it")
        return placement

    def _listed(self, name: str) -> Device | None:
        while name and name not in self.devices:
            name = name.rpartition(".")[0]
        return self.devices.get(name)

    def device_of(self, name: str, wanted: Tensor) -> Device:
        listed = self._listed(name)
        if listed is not None:
            return listed
        return "cpu" if wanted.is_meta else wanted.device

    @property
    def only_device(self) -> Any:
        """None unless there is exactly one."""
        distinct = {torch.device(device) if isinstance(device, str) else device for device in self.devices.values()}
        return distinct.pop() if len(distinct) == 1 else None

    def dispatch(self, model: nn.Module) -> None:
        """Has accelerate move the activations between devices, and fetch the weights that stay on the CPU."""
        if self.devices and self.only_device is None:
            skipped = getattr(model, "_skip_keys_device_placement", None)
            require("accelerate", "transformers").dispatch_model(model, dict(self.devices), skip_keys=skipped)


def _inferred(
    strategy: str, names: ModelMap, loaders: Iterable[Loader], dtypes: Mapping[str, torch.dtype]
) -> Mapping[str, Device]:
    """accelerate's choice, for weights of the sizes that they will have."""
    accelerate = require("accelerate.utils", "transformers")
    sizes = {name: weight.tensor.numel() * dtypes[name].itemsize for name, weight in names.weights.items()}
    for loader in loaders:
        if all(entry.form.format for entry in loader.entries):
            made = {name: tensor.numel() for name, tensor in loader.describe().items() if name in names.weights}
            share = sum(entry.form.nbytes for entry in loader.entries) / max(sum(made.values()), 1)
            sizes |= {names.weights[name].name: round(share * values) for name, values in made.items()}
    blanks = [
        (weight, nn.Parameter(torch.empty(sizes[name], dtype=torch.uint8, device="meta"), requires_grad=False))
        for name, weight in names.weights.items()
        if name == weight.name
    ]
    whole = {"no_split_module_classes": list(getattr(names.model, "_no_split_modules", None) or ())}
    with substituted(blanks):
        memory = None
        if strategy != "sequential":
            memory = accelerate.get_balanced_memory(names.model, low_zero=strategy == "balanced_low_0", **whole)
        return accelerate.infer_auto_device_map(names.model, max_memory=memory, **whole)
