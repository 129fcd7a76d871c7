import pytest

from tests.support.stack import RunningStack, require


@pytest.fixture(params=["native", pytest.param("docker", marks=pytest.mark.slow)])
def runtime(request):
    require(request.param)
    return request.param


@pytest.fixture
def stack(tmp_path):
    """In an empty folder, and not up yet."""
    stack = RunningStack(tmp_path)
    yield stack
    stack.cli("down", "--wipe")
