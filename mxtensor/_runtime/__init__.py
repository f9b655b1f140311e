"""Running a packed model: fused modules, and compiled decoding steps."""
