"""The kernels. Each one accepts a problem or says why not, and `selection` picks the first that accepts."""
