from mxtensor._backends.interface import Kernel

KERNELS: tuple[Kernel, ...] = ()
