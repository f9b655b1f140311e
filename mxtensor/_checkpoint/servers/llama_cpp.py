"""What llama.cpp needs of an export, which its own converter makes a GGUF file of.

The converter copies NVFP4 weights around the code that rearranges each architecture's dense ones, and llama.cpp has a
place for the global scales of only some layers. So what is not listed here, and was not run, could be silently wrong.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.servers.base import Export, Server
from mxtensor._formats import FP8_BLOCK, FP8_FORMATS, NVFP4, Format
from mxtensor._model.drafts import find_drafts
from mxtensor._model.weights import Role

VERSION = "1.0.0 (f5e6915)"
CONVERTER = "llama.cpp/convert_hf_to_gguf.py"
GGUF_FILE = "model.gguf"
NVFP4_BLOCK = 64  # Four of ours make one of GGUF's.
GPT_OSS = "GptOssForCausalLM"
PACKED_LAYERS = re.compile(
    r"(.*\.)?(lm_head|self_attn\.([qkvo]|qkv)_proj|(gate|up|down|gate_up)_proj|experts\.\d+\.w[123]|mlp\.c_(fc|proj)"
    r"|linear_attn\.(in_proj_(qkvz?|[zab])|out_proj)|self_attn\.out_proj|feed_forward\.w[123]"
    r"|mixer\.([qkvo]|in|out)_proj|shared_mlp\.output_linear)\.weight"
)
TOWERS = re.compile(r"(^|\.)(visual|(vision|audio)_\w+)\.")


class Architecture(NamedTuple):
    dense: tuple[str, ...] = ()  # Layers with usual names, whose packed rows it fails to put in its own order.
    drafts: bool = False  # Whether the converter expects layers of multi-token prediction, unless told otherwise.
    assumes: str | None = None  # A setting that it takes to be true, whatever config.json says.


def _each(names: str, architecture: Architecture) -> dict[str, Architecture]:
    """A name with a + has images too."""
    endings = {name: "ForConditionalGeneration" if "+" in name else "ForCausalLM" for name in names.split()}
    return {name.rstrip("+") + ending: architecture for name, ending in endings.items()}


ARCHITECTURES = {
    **_each(
        "Llama Llama4 Llama4+ Mistral Ministral3 Mistral3+ Mixtral Phi3 SmolLM3 Starcoder2 StableLm", Architecture()
    ),
    **_each("Qwen2 Qwen2Moe Qwen2_5_VL+ Qwen3 Qwen3VL+ Qwen3VLMoe+ Gemma Gemma2 Gemma3 Gemma3+ Gemma4", Architecture()),
    **_each("Gemma4+ Granite GraniteMoe GraniteMoeShared Olmo2 Olmo3 Olmoe Glm4 DeepseekV2 GptOss", Architecture()),
    **_each("Apertus Arcee Cohere Ernie4_5 Exaone4 HunYuanDenseV1 Lfm2 Nemotron NemotronH SeedOss", Architecture()),
    **_each("DeepseekV3 MiniMaxM2", Architecture()),
    **_each("Qwen3Next Qwen3_5 Qwen3_5+ Qwen3_5Moe Qwen3_5Moe+", Architecture(drafts=True)),
    **_each("DeepseekV32 Glm4Moe Glm4MoeLite GlmMoeDsa", Architecture(drafts=True)),
    **_each("Qwen3Moe", Architecture(assumes="norm_topk_prob")),
    **_each("Olmo", Architecture(dense=("q_proj", "k_proj"))),
}


def _class_name(export: Export) -> str | None:
    classes = export.config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else None


def _text_settings(export: Export) -> Mapping[str, Any]:
    text = export.config.get("text_config")
    return {**export.config, **(text if isinstance(text, dict) else {})}


def _formats(export: Export) -> set[Format]:
    return {recipe.format for recipe in export.modules.packed}


def _faults(export: Export) -> Iterator[str]:
    name = _class_name(export)
    if name is None:
        yield "its converter needs a transformers model whose config.json names its class under `architectures`"
        return
    if name not in ARCHITECTURES:
        yield (
            f"{name} is not among the architectures that its converter is known to keep right when packed; to try it, "
            "leave out the server and write --to modelopt, or give the converter the original model"
        )
        return
    yield from _format_faults(export, name)
    if export.layout.name != "gpt-oss":
        yield from _tile_faults(export)
        yield from _layer_faults(export, ARCHITECTURES[name])


def _format_faults(export: Export, name: str) -> Iterator[str]:
    if name == GPT_OSS:
        if export.layout.name != "gpt-oss":
            yield "its converter takes gpt-oss only with mxfp4 experts; use --format mxfp4 --to gpt-oss"
        return
    for recipe, layers in export.modules.packed.items():
        if recipe.format != NVFP4 and not (recipe.format in FP8_FORMATS and NVFP4 in _formats(export)):
            yield f"its converter keeps this model packed only in nvfp4, but {layers[0]} is {recipe.format}; use nvfp4"
    listed = export.config.get("quantization_config", {}).get("quantized_layers", ())
    if layer := next((layer for layer in listed if f"{layer}.weight" not in export.entries), None):
        yield f"its converter refuses settings that name {layer}, which the files do not; write --to compressed-tensors"


def _tile_faults(export: Export) -> Iterator[str]:
    """The converter takes a tile's size from the shapes in ModelOpt, and else from a scheme with activations."""
    tile = FP8_BLOCK.block
    is_declared = any(format == FP8_BLOCK and activations for format, activations in export.modules.packed)
    for name, entry in export.entries.items():
        spans = [size for size in entry.form.shape if size > tile and entry.form.format == FP8_BLOCK]
        if export.layout.name == "modelopt" and any(size % tile for size in spans):
            yield f"its converter would misplace the scales of {name}, which ends inside a tile; choose fp8 for it"
        elif export.layout.name != "modelopt" and spans and not is_declared:
            yield f"its converter refuses weight-only fp8_block in this layout, as in {name}; choose fp8 for it"


def _layer_faults(export: Export, architecture: Architecture) -> Iterator[str]:
    """One remedy covers every layer that has to stay dense."""
    causes: dict[str, str] = {}
    with_other_experts = {_experts(name, export) for name, each in export.entries.items() if each.form.format != NVFP4}
    for name, entry in export.entries.items():
        weight = export.names.weight(export.origins[name])
        if entry.form.format != NVFP4:
            continue
        if weight is not None and weight.role is Role.EMBEDDING:
            yield f"it has no packed embeddings, such as {name}; leave them, and a head that is tied to them, dense"
        elif cause := _cause(name, entry.form, architecture):
            causes.setdefault(_pattern(name, export), cause)
        elif (block := _experts(name, export)) and block in with_other_experts:
            causes.setdefault(block, f"its converter needs all of the experts in {block} in nvfp4, or none")
    if causes:
        remedy = shlex.join(["--exclude", *causes])
        yield f"{next(iter(causes.values()))}; quantize the original with {remedy}"


def _experts(name: str, export: Export) -> str | None:
    """The module of experts that a weight belongs to."""
    weight = export.names.weight(export.origins[name])
    return weight.name.rpartition(".")[0] if weight is not None and weight.role is Role.EXPERTS else None


def _cause(name: str, form: Form, architecture: Architecture) -> str | None:
    if name.split(".")[-2] in architecture.dense:
        return f"it would misread a packed {name}, whose rows its converter leaves in the wrong order"
    if not PACKED_LAYERS.fullmatch(name) or TOWERS.search(name):
        return f"it cannot load a packed {name}"
    if form.length % NVFP4_BLOCK:
        return f"it stores nvfp4 in blocks of {NVFP4_BLOCK}, but {name} has {form.length} inputs"
    return None


def _pattern(name: str, export: Export) -> str:
    """For this layer of every block, by the model's own name for it."""
    weight = export.names.weight(export.origins[name])
    own = name if weight is None else weight.name
    layer = own.rpartition(".")[0]  # For stacked experts this is all of them.
    return re.sub(r"\.\d+(?=\.)", ".*", layer)


def _differences(export: Export) -> Iterator[str]:
    recipes = export.modules.packed
    if any(recipe.activations for recipe in recipes):
        yield "llama.cpp ignores the activations' format and their scales"
    is_weight_only = export.layout.name == "modelopt" and not any(recipe.activations for recipe in recipes)
    lower = "" if is_weight_only else ", and to 4 bits for prompts on Blackwell unless GGML_CUDA_MMQ_PREC=q8 is set"
    yield f"llama.cpp rounds the activations of packed layers to 8-bit integers{lower}"
    if _formats(export) & {*FP8_FORMATS}:
        yield "llama.cpp's converter widens the FP8 layers to bfloat16"
    if export.modules.cache:
        yield "llama.cpp keeps a 16-bit KV cache unless it is told otherwise"
    key = ARCHITECTURES[_class_name(export) or ""].assumes
    if key and not _text_settings(export).get(key):
        yield f"llama.cpp computes as if {key} were true, which in this model it is not"
    if any(map(TOWERS.search, export.entries)):
        yield "the commands below serve text alone; for images or sound, see the converter's --mmproj"
    yield f"the commands below need the source of llama.cpp {VERSION} or later in ./llama.cpp, and its llama-server"


def _commands(export: Export, folder: str) -> list[list[str]]:
    file = f"{folder.rstrip('/')}/{GGUF_FILE}"
    lacks_drafts = ARCHITECTURES[_class_name(export) or ""].drafts and not find_drafts(export.entries, export.names)
    convert = ["python", CONVERTER, folder, "--outfile", file]
    if lacks_drafts:
        convert.append("--no-mtp")
    if _formats(export) & {*FP8_FORMATS}:  # They then go the way of dense layers, which suits every architecture.
        convert += ["--outtype", "bf16"]
    return [convert, ["llama-server", "--model", file]]


# ModelOpt's layout comes first, as only it tells llama.cpp that activations are not to be rounded to 4 bits.
LLAMA_CPP = Server("llama.cpp", ("modelopt", "compressed-tensors", "gpt-oss"), _faults, _differences, _commands)
