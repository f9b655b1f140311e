"""Loads a folder as vLLM's workers do, and runs it."""

import gc
import importlib
import sys
import tempfile

import torch
from vllm import distributed
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

from tests.servers.worker import attention, experts, linear

TRACK = DefaultModelLoader.track_weights_loading


def is_weight_only(method):
    return method.spec.activation is None if hasattr(method, "spec") else getattr(method, "use_a16", False)


def check_filled(loader, model, loaded, quantized):
    """vLLM's check for parameters that stay empty, less the input scales that it gives weight-only layers."""
    unused = {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if is_weight_only(getattr(module, "quant_method", None))
        for name, _ in module.named_parameters(recurse=False)
        if "input_" in name
    }
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters[name]) for name in {*(loaded or parameters), *unused} if name in parameters}
    names = {name for name, parameter in parameters.items() if id(parameter) in filled}  # Some have two.
    TRACK(loader, model, names, quantized)


def install():
    importlib.import_module("vllm.v1.worker.cpu.shm")  # It gives the CPU the calls that vLLM makes of a GPU.
    CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)  # Each known one wants its kernels.
    attention.install()
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None  # Looked up, but not called.
    stand_ins = linear.STAND_INS | experts.STAND_INS | {"_run_in_subprocess": lambda call: call()}
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm.")]
    for name, stand_in in stand_ins.items():
        holders = [module for module in modules if name in vars(module)]
        assert holders, f"vLLM no longer has {name}"
        for module in holders:
            setattr(module, name, stand_in)
    # In float32 a right export agrees to five digits, where bfloat16 would hide a small misreading.
    for config in (each for module in (modelopt, mxfp4) for each in vars(module).values()):
        if hasattr(config, "get_supported_act_dtypes"):
            config.get_supported_act_dtypes = staticmethod(lambda: [torch.float32])
    DefaultModelLoader.track_weights_loading = check_filled
    # Memory that no stored tensor fills then holds NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_grad_enabled(False)
    gc.freeze()  # Or the collections of each load spend seconds on what was imported.


def load(folder, drafter=False):
    """With `drafter`, the model is that of the folder's layers of multi-token prediction."""
    config = EngineArgs(
        model=folder,
        dtype="float32",
        max_model_len=128,
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
        compilation_config={"custom_ops": ["none"]},
        model_loader_extra_config={"enable_weights_track": True},
    ).create_engine_config()
    if drafter:  # The engine's arguments would ask for a runner that drafts, and only the loader is needed.
        target = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **target)
    rotary_embedding._ROPE_DICT.clear()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as meeting:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()
        distributed.init_distributed_environment(1, 0, f"file://{meeting}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model_config = config.speculative_config.draft_model_config if drafter else None
        return config, get_model(vllm_config=config, model_config=model_config)


def facts(model):
    """What was loaded, for the parts that logits do not reach."""
    decoded = (
        decode()[: getattr(module, "org_vocab_size", None)]  # A head is padded.
        for module in model.modules()
        for decode in vars(module).get("decoders", ())
    )
    sums = [(weight.numel(), float(weight.square().sum(dtype=torch.float64))) for weight in decoded]
    # Quantization settings give each attention layer some single scales, whether or not they are used.
    dense = [] if sums else [parameter for parameter in model.parameters() if parameter.numel() > 1]
    layers = [module for module in model.modules() if isinstance(module, (Attention, MLAAttention))]
    caches = [layer for layer in layers if layer.kv_cache_dtype.startswith("fp8")]
    return {
        "packed_values": sum(count for count, _ in sums),
        "packed_squares": sum(squares for _, squares in sums),
        "dense_squares": sum(float(each.double().square().sum()) for each in dense),
        "cache_scales": [[float(layer._k_scale), float(layer._v_scale)] for layer in caches],
    }


def logits(config, model, tokens):
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:
        positions = positions.expand(3, -1)
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(tokens)):
        hidden = model(input_ids=torch.tensor(tokens), positions=positions, intermediate_tensors=None)
        return model.compute_logits(hidden)
