"""A transformers quantizer. Importing this module registers it, and so does any call that packs such a model.

model = AutoModelForCausalLM.from_pretrained(name, quantization_config=MXTensorConfig("nvfp4"))
model.save_pretrained(folder)
"""

from mxtensor._checkpoint.pretrained import MXTensorConfig, _Quantizer  # noqa: F401  Pickles of models name it.

__all__ = ["MXTensorConfig"]
