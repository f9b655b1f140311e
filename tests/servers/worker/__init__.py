"""Runs in vLLM's environment, and never imports mxtensor.

vLLM's own code reads the settings, builds the model, picks each layer's scheme, loads the weights, merges their scales
and routes the tokens. Where it would call a compiled kernel, the modules here compute in plain float32.
"""
