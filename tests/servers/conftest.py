import os
from pathlib import Path

import pytest

from tests.servers.families import FAMILIES, tiny_family, varied
from tests.servers.oracle import Vllm
from tests.support.architectures import tiny

OTHER_TASKS = dict.fromkeys(("llava", "paddleocr_vl"), "vision-language")


@pytest.fixture(scope="session")
def environment():
    """The one that holds vLLM, and SGLang's source."""
    if "MXTENSOR_SERVERS" not in os.environ:
        pytest.skip("needs vLLM: run `make test-servers`")
    return Path(os.environ["MXTENSOR_SERVERS"]).absolute()


@pytest.fixture(scope="session")
def vllm(environment, tmp_path_factory):
    with Vllm.started(environment / "bin/python") as process:
        yield Vllm(process.stdin, process.stdout, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the folder of a family's tiny dense model."""
    root = tmp_path_factory.mktemp("families")

    def folder(kind):
        if not (root / kind).exists():
            model = tiny_family(kind) if kind in FAMILIES else varied(tiny(OTHER_TASKS.get(kind, "causal"), kind))
            model.save_pretrained(root / kind)
        return root / kind

    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
