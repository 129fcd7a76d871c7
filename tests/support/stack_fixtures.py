"""Fixtures for a conftest.py. A module names its `SETTINGS`, and gets one stack for each profile that it asks for."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.caller import LEGACY, MODERN
from tests.support.stack import running_stack

pytest.register_assert_rewrite("tests.support.field_helpers")

from tests.support.field_helpers import APP, Client, Gate  # noqa: E402


@pytest.fixture(scope="module")
def stack_of(request, tmp_path_factory):
    running = []

    @functools.cache
    def start(profile):
        running.append(owner := contextlib.ExitStack())
        folder = tmp_path_factory.mktemp(profile)
        return owner.enter_context(running_stack(folder, profile=profile, **{"app": APP} | request.module.SETTINGS))

    yield start
    with ThreadPoolExecutor() as pool:  # stopping is mostly waiting
        list(pool.map(contextlib.ExitStack.close, running))


@pytest.fixture
def profile():
    return "shared"


@pytest.fixture
def version():
    return LEGACY


@pytest.fixture
def stack(stack_of, profile):
    return stack_of(profile)


@pytest.fixture
def connect(stack):
    """Makes clients, with the stack's first token if it has any. Their sessions end with the test."""
    token = stack.env.get("MCP_REPLICAS_TOKENS", "").partition(",")[0]
    with contextlib.ExitStack() as clients:

        def connect(version=LEGACY, *, initialize=True, **options):
            headers = {"authorization": f"Bearer {token}"} if token else {}
            client = clients.enter_context(Client(stack.url, version, headers))
            clients.callback(lambda: client.session and client.send("DELETE"))
            return client.initialize(**options) if initialize and version != MODERN else client

        yield connect


@pytest.fixture
def client(connect, version):
    return connect(version)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(64) as pool:
        yield pool


@pytest.fixture
def new_gate(tmp_path, pool):
    """Opens its gates before `pool` waits for its threads, so that a failed test leaves no call waiting."""
    with contextlib.ExitStack() as gates:
        numbers = itertools.count()

        def new_gate():
            gate = Gate(tmp_path / f"gate-{next(numbers)}")
            gates.callback(gate.open)
            return gate

        yield new_gate


@pytest.fixture
def gate(new_gate):
    return new_gate()
