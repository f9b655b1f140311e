import os
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.servers.llama_cpp.install import PACKAGES, source_in
from tests.support.architectures import VOCABULARY


class LlamaCpp:
    """Its converter, which runs in this process, and its library, which does not."""

    def __init__(self, folder):
        self.source = source_in(folder)
        self.runner = folder / "runner"
        self.gguf = import_module("gguf")
        self.conversion = import_module("conversion")

    def convert(self, arguments, has_tokenizer=False):
        """Runs convert_hf_to_gguf.py. It knows only published tokenizers, so a tiny model goes without."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["convert_hf_to_gguf.py", *map(str, arguments)])
            model_class = self._class_for(Path(arguments[0]))
            patch.setattr(model_class, "no_mtp", False)  # The converter's option sets it on the class.
            if not has_tokenizer:
                # Mistral 3's class hands its work to one that is derived from Llama's.
                for each in (model_class, self.conversion.get_model_class("LlamaForCausalLM")):
                    patch.setattr(each, "set_vocab", _no_vocabulary)
                patch.setattr(self.conversion.TextModel, "get_vocab_base_pre", lambda model, tokenizer: "default")
            runpy.run_path(str(self.source / "convert_hf_to_gguf.py"), run_name="__main__")

    def _class_for(self, folder):
        settings = self.conversion.ModelBase.load_hparams(folder, False)
        name = self.conversion.get_model_architecture(settings, self.conversion.ModelType.TEXT)
        return self.conversion.get_model_class(name)

    def run(self, file, *arguments):
        ended = subprocess.run([self.runner, file, *map(str, arguments)], capture_output=True, check=False)
        if ended.returncode:
            raise RuntimeError(ended.stderr.decode())
        return ended.stdout

    def logits(self, file, tokens):
        return torch.frombuffer(bytearray(self.run(file, "logits", *tokens)), dtype=torch.float32).view(len(tokens), -1)


def _no_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(VOCABULARY)


@pytest.fixture(scope="package")
def llama_cpp():
    if "MXTENSOR_LLAMA_CPP" not in os.environ:
        pytest.skip("needs llama.cpp: run `make test-servers`")
    folder = Path(os.environ["MXTENSOR_LLAMA_CPP"]).resolve()
    with pytest.MonkeyPatch.context() as patch:
        # The converter needs the gguf package that came with it.
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            patch.delitem(sys.modules, name)
        source = source_in(folder)
        patch.setattr(sys, "path", [str(source / "gguf-py"), *sys.path, str(source), str(folder / PACKAGES)])
        yield LlamaCpp(folder)
