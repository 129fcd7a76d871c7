"""Redis by URL: TLS, a password in a file, and deployments that share one server."""

import pytest
import trustme

from mcp_replicas.deploy.ports import free_port
from tests.support.caller import Caller
from tests.support.processes import Redis, Replica
from tests.support.rig import WORKSHOP, count, python, run, step

ADD = "import sys, mcp_replicas; print(mcp_replicas.Counter(sys.argv[1]).add_sync())"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A Redis with TLS and a user, its URL, and the folder with `ca.pem` and `password`."""
    folder, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "redis.pem")
    (folder / "password").write_text("hunter2\n")
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        "redis.pem",
        "--tls-key-file",
        "redis.pem",
        "--tls-auth-clients",
        "no",
    ]
    with Redis(folder, *tls, "--user", "shop", "on", ">hunter2", "~mcpr1:*", "+@all") as redis:
        yield redis, f"rediss://shop@127.0.0.1:{port}?password_file={folder}/password", folder


def test_a_replica_reaches_redis_over_tls_and_needs_only_its_own_keys(secured, name):
    redis, url, folder = secured
    with Replica(folder, WORKSHOP, redis_url=f"{url}&ssl_ca_certs={folder}/ca.pem") as replica:
        with Caller(replica.url) as caller:
            assert run(caller, step("add", name, 3)) == [3]
        assert "shop" in {client["user"] for client in redis.client.client_list()}
    assert redis.client.get(f"mcpr1:{{default}}:counter:{name}") == b"3"


def test_a_certificate_from_an_unknown_authority_is_refused(secured, name):
    redis, url, _ = secured
    done = python("-c", ADD, name, redis_url=url, redis_timeout=0.5)
    assert "Unavailable" in done.stderr
    assert "certificate verify failed" in done.stderr
    assert not redis.client.keys(f"*{name}")


def test_deployments_with_different_names_share_nothing(redis, caller, name):
    run(caller, step("add", name, 10))
    assert python("-c", ADD, name, redis_url=redis.url, name="another").stdout == "1\n"
    assert count(caller, name) == 10
