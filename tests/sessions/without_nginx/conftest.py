"""These tests choose the replica for each request, and look into Redis. A module names its replicas' `SETTINGS`."""

import contextlib

import pytest

from tests.support.caller import LEGACY
from tests.support.direct_replicas import running_replicas
from tests.support.field_helpers import Client
from tests.support.rig import bearer


@pytest.fixture(scope="module")
def replicas(request, tmp_path_factory):
    with running_replicas(tmp_path_factory.mktemp("replicas"), **request.module.SETTINGS) as replicas:
        yield replicas


@pytest.fixture
def connect(replicas, profile):
    """Makes clients of named callers, on replica A. Their sessions end with the test."""
    with contextlib.ExitStack() as clients:

        def connect(caller="ada", version=LEGACY, *, initialize=True):
            client = clients.enter_context(Client(replicas.urls(profile)[0], version, bearer(caller)))
            clients.callback(lambda: client.session and client.send("DELETE"))
            return client.initialize() if initialize else client

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def b(replicas, profile):
    """The URL of replica B."""
    return replicas.urls(profile)[1]
