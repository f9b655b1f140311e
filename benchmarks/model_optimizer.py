"""NVIDIA Model Optimizer's NVFP4 weights, for `benchmarks.accuracy`, in an environment that has nvidia-modelopt.

OTHER_VENV/bin/python benchmarks/model_optimizer.py MODEL BATCHES.pt FOLDER nvfp4 [max|local_hessian]

It rounds in a Triton kernel, which a CPU cannot run, so `rounded` stands in for that. Its own export must agree.
"""

import argparse
import copy
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.kernels.quantization.gemm.fp4_kernel import compute_fp4_scales
from modelopt.torch.quantization import tensor_quant
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


def rounded(x: Tensor, amax: Tensor, largest: Tensor | None, narrows: bool, top: float, dtype: object) -> Tensor:
    scales = compute_fp4_scales(amax, largest, narrows, top).reshape(-1, 1).clamp(min=1e-30)
    values = (x.reshape(len(scales), -1) / scales).clamp_(-6, 6)
    steps = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(0.5)
    return values.div_(steps).round_().mul_(steps).mul_(scales).view_as(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("batches", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("format", choices=["nvfp4"])
    parser.add_argument("algorithm", nargs="?", choices=("max", "local_hessian"), default="max")
    options = parser.parse_args()

    vars(tensor_quant.triton_kernel).update(IS_AVAILABLE=True, static_blockwise_fp4_fake_quant=rounded)
    config = copy.deepcopy(mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG)
    config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    if options.algorithm == "max":
        config["algorithm"] = "max"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batches = torch.load(options.batches, weights_only=True)

    def run_batches(model: nn.Module) -> None:
        for batch in batches:
            model.base_model(input_ids=batch, use_cache=False)

    mtq.quantize(model, config, run_batches)
    with torch.no_grad():
        loss = model(input_ids=batches[0], labels=batches[0]).loss
        export_hf_checkpoint(model, export_dir=options.folder)
    (options.folder / "loss.txt").write_text(str(loss.item()))


if __name__ == "__main__":
    main()
