"""Fails unless the installed mxtensor is whole. A build with no compiler succeeds too, but leaves out the core."""

from importlib.resources import files
from pathlib import Path

import torch
import torch.nn.functional as F

import mxtensor as mx

CHECKOUT = Path(__file__).resolve().parents[1]


def check_files() -> None:
    package = files("mxtensor")
    assert Path(mx.__file__).resolve().parent != CHECKOUT / "mxtensor", "this is the checkout, not a wheel"
    assert (package / "py.typed").is_file()
    for source in (CHECKOUT / "kernels" / "gpu").iterdir():
        assert (package / "_backends" / "native" / "sources" / source.name).read_bytes() == source.read_bytes()


def check_core() -> None:
    torch.manual_seed(0)
    x = torch.randn(4, 256)
    with mx.use_backends("cpu"):  # Without the core these raise, and do not fall back.
        weight = mx.quantize(torch.randn(64, 256), "nvfp4")
        product = F.linear(x, weight)
        print(mx.explain(x, weight).kernel)
    with mx.use_backends("reference"):
        torch.testing.assert_close(product, x @ weight.dequantize().T, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    check_files()
    check_core()
