import pytest

from tests.support.stack import RunningStack


@pytest.fixture
def stack(tmp_path):
    """In an empty folder, and not up yet."""
    stack = RunningStack(tmp_path)
    yield stack
    stack.cli("down", "--wipe")
