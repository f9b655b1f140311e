"""Training's kernels on each backend. Importing this package offers them to selection."""

from mxtensor._backends.selection import register
from mxtensor.training._kernels import cpu, gpu, reference

register(*cpu.KERNELS, *gpu.KERNELS, *reference.KERNELS)
