"""The `torch.ops.mxtensor` operators. They take plain tensors, check them, and run the selected kernel."""
