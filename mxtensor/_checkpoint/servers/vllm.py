"""What vLLM 0.35 needs of an export."""

from collections.abc import Iterator

from mxtensor._checkpoint.servers import vllm_fp8
from mxtensor._checkpoint.servers.base import Export, Server
from mxtensor._formats import MXFP4, MXFP8, NVFP4
from mxtensor._model.fused import fused_sets


def _faults(export: Export) -> Iterator[str]:
    recipes = {name: entry.form.recipe for name, entry in export.entries.items() if len(entry.form.shape) == 2}
    for members in fused_sets(recipes):
        if len({recipes[name] for name in members}) > 1:
            layers = " and ".join(members)
            yield f"servers that run {layers} as one layer will refuse them, since they are not packed alike"
    for (format, activations), layers in export.modules.packed.items():
        if format == NVFP4 and activations not in (None, NVFP4):
            yield f"vLLM refuses nvfp4 weights with {activations} activations, as in {layers[0]}; use nvfp4 or none"
    yield from vllm_fp8.faults(export)


def _differences(export: Export) -> Iterator[str]:
    yield from vllm_fp8.differences(export)
    for format, activations in export.modules.packed:
        if format in (MXFP4, MXFP8) and activations is None and export.layout.name == "compressed-tensors":
            yield f"vLLM has no weight-only {format}: where the GPU can, it quantizes these layers' activations too"


def _commands(export: Export, folder: str) -> list[list[str]]:
    return [["vllm", "serve", folder, *vllm_fp8.arguments(export)]]


VLLM = Server("vllm", ("compressed-tensors", "modelopt", "gpt-oss"), _faults, _differences, _commands)
