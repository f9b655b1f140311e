import os
from pathlib import Path

import pytest

from tests.servers.oracle import Vllm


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
