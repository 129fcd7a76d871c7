import os
import subprocess

import pytest

from mcp_replicas.deploy import scaffold
from mcp_replicas.errors import SetupError
from tests.support.docs import ROOT


def test_init_writes_the_single_copies_for_the_users_server_and_overwrites_nothing(stack):
    folder = stack.folder
    (folder / "shop.py").write_text("")
    (folder / "Makefile").write_text("mine")
    (folder / ".dockerignore").write_text("mine")
    assert "kept  Makefile" in stack.cli("init", "shop.py:app").stdout
    assert (folder / "Makefile").read_text() == "mine"
    assert {"mine", "**/.env"} <= set((folder / "services/Dockerfile.dockerignore").read_text().split())
    for name in ("nginx/nginx.conf", "services/redis.sh", "deploy/kubernetes/base/replica.yaml"):
        assert (folder / name).read_text() == (ROOT / name).read_text()
    assert "${APP:-shop.py:app}" in (folder / "docker-compose.yml").read_text()

    (folder / "nginx/nginx.conf").write_text("edited")
    assert "wrote" not in stack.cli("init", "shop.py:app").stdout
    assert (folder / "nginx/nginx.conf").read_text() == "edited"
    assert "shop.py' has no attribute 'app'" in stack.cli("serve", "--check", check=False).stderr


PRIVATE = [".env", "app/.env", "tls/tls.key", "certs/server.key", "privkey.pem", "reports/load.html"]


def not_ignored(folder, names):
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    command = ["git", "-c", f"core.excludesFile={os.devnull}", "check-ignore", "--no-index", *names]
    ignored = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.splitlines()
    return [name for name in names if name not in ignored]


def init(folder):
    (folder / "server.py").touch()
    return dict(scaffold.write(folder, "server.py:mcp"))


@pytest.mark.parametrize(
    "own",
    [None, b"", b"mine\n", b"mine", b"a\r\nmine\r\n", b"a\r\nmine", b"mine\n# caf\xe9 .env", b"mine\n.env\n!.e*\n"],
)
def test_after_init_git_ignores_secrets_and_reports(tmp_path, own):
    file = tmp_path / ".gitignore"
    if own is not None:
        file.write_bytes(own)
    init(tmp_path)
    shared = ["server.py", "docker-compose.yml", "app/reports/views.py", "vendor/mcp-replicas/services/install.sh"]
    assert not_ignored(tmp_path, PRIVATE + shared + (["mine"] if own else [])) == shared
    written = file.read_bytes()
    assert written.startswith(own or b"")
    assert written.count(b"\r\n") in (0, written.count(b"\n"))
    assert not any(init(tmp_path).values()) and file.read_bytes() == written


def test_git_ignores_the_tls_key_that_the_settings_name(tmp_path):
    (tmp_path / ".env").write_text("MCP_REPLICAS_TLS_KEY='certs/[a] b.pem'\n")
    init(tmp_path)
    assert not_ignored(tmp_path, ["certs/[a] b.pem", "certs/a b.pem"]) == ["certs/a b.pem"]


def test_init_says_when_a_rule_cannot_keep_a_secret_out_of_git(tmp_path, capsys):
    (tmp_path / ".gitignore").symlink_to("elsewhere")
    with pytest.raises(SetupError, match="symbolic link"):
        init(tmp_path)
    (tmp_path / ".gitignore").unlink()

    (tmp_path / ".env").touch()
    for command in (["init", "--quiet"], ["add", "--force", ".env"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    init(tmp_path)
    assert "git rm --cached .env" in capsys.readouterr().err
