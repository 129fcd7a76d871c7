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
