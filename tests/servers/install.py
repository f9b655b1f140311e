"""Installs vLLM for the CPU into the environment that runs this file, and SGLang's source beside it."""

import re
import subprocess
import sys
from importlib.metadata import requires

SERVERS = ["vllm==0.35.0", "sglang==1.0.1"]
# vLLM asks for a later torch for the sake of its compiled kernels, which are not used.
TORCH = ["torch==2.13.0", "torchvision==0.28.0"]
FOR_GPUS = re.compile(
    r"torch|pynvvideocodec|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)


def install(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-compile", *arguments], check=True)


if __name__ == "__main__":
    install("--no-deps", *SERVERS)
    install("--no-warn-conflicts", *TORCH, *(needed for needed in requires("vllm") if not FOR_GPUS.match(needed)))
