"""What vLLM 0.35 needs of an export. `make test-servers` holds this to its loader and its source."""

from collections.abc import Iterator

from mxtensor._checkpoint.servers import layers, routing, vllm_fp8
from mxtensor._checkpoint.servers.base import Export, Server
from mxtensor._formats import MXFP4, MXFP8, NVFP4

BUILDS = layers.Builds(
    "vLLM",
    dense_heads="Bloom DeepseekV4 Dory FalconH1 GptOss Inkling2 Mamba2 OPT Qwen3Next Zamba2 Zaya".split(),
    dense_layers={"Bloom": "query_key_value", "CohereAsr": r"encoder\..*\.feed_forward", "Zaya": "experts"},
    packed_towers="Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe".split(),
)


def _faults(export: Export) -> Iterator[str]:
    yield from layers.faults(export, BUILDS)
    for (format, activations), names in export.modules.packed.items():
        if format == NVFP4 and activations not in (None, NVFP4):
            yield f"vLLM refuses nvfp4 weights with {activations} activations, as in {names[0]}; use nvfp4 or none"
    yield from vllm_fp8.faults(export)


def _differences(export: Export) -> Iterator[str]:
    yield from vllm_fp8.differences(export)
    yield from layers.differences(export, BUILDS.label)
    yield from routing.differences(export.config, BUILDS.label)
    for format, activations in export.modules.packed:
        if format in (MXFP4, MXFP8) and activations is None and export.layout.name == "compressed-tensors":
            yield f"vLLM has no weight-only {format}: where the GPU can, it quantizes these layers' activations too"
        elif format in (MXFP4, MXFP8) and activations in (MXFP4, MXFP8, NVFP4) and activations != format:
            yield f"vLLM gives {format} weights {format} activations where the GPU can, and never {activations}"


def _caveats(export: Export) -> Iterator[str]:
    for format, activations in export.modules.packed:
        if format in (MXFP4, NVFP4) and activations == format:
            yield f"on a GPU without FP4 products, vLLM leaves the activations of {format} layers dense"


def _commands(export: Export, folder: str) -> list[list[str]]:
    return [["vllm", "serve", folder, *vllm_fp8.arguments(export)]]


VLLM = Server(
    "vllm", ("compressed-tensors", "modelopt", "gpt-oss"), _faults, _differences, _commands, _caveats, fuses=True
)
