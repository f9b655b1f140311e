import pytest

from tests.checkpoint.conftest import out, source  # noqa: F401
from tests.support.hub import local_hub


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as stand_in:
        yield stand_in
