import shutil

import pytest


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives the folder of a tiny dense model with a tokenizer, which tests must leave as it is."""
    from tests.checkpoint.support import dense_model
    from tests.support.models import save_with_tokenizer

    root = tmp_path_factory.mktemp("sources")

    def folder(kind):
        if not (root / kind).exists():
            save_with_tokenizer(dense_model(kind), root / kind)
        return root / kind

    return folder


@pytest.fixture
def llama(source, tmp_path):
    """A copy to damage."""
    return shutil.copytree(source("llama"), tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
