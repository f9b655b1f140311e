from mxtensor._backends.triton import search

KERNELS = (*search.KERNELS,)
