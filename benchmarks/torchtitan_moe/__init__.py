"""Trains torchtitan's debug mixture of experts with its own `Trainer`, on two gloo ranks of the CPU."""
