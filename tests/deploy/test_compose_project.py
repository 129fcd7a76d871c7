import re

import pytest

from mcp_replicas.deploy.compose_project import choose_name

IMAGE_NAME = re.compile(r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*")  # from the OCI distribution specification


@pytest.mark.parametrize("folder", ["shop", "shop_", "a_-b", "a___b", "___", "Café 2"])
def test_any_folder_gives_a_project_whose_images_can_be_named(tmp_path, folder):
    assert IMAGE_NAME.fullmatch(choose_name(tmp_path / folder) + "-replica")


@pytest.mark.parametrize("folder", ["shop-", "my_shop", "a__b"])
def test_a_name_that_docker_accepts_is_kept_and_with_it_the_volumes(tmp_path, folder):
    assert choose_name(tmp_path / folder).startswith(f"mcp-replicas-{folder}-")
