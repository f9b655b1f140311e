"""What the training tests share."""

import torch


def ends_of(sizes):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32)
