"""The user's TLS certificate, and the copy of it that nginx reads."""

import shutil
import ssl
from collections.abc import Mapping

from ..errors import SetupError
from .deployment import Deployment


def check(deployment: Deployment) -> None:
    certificate, key = deployment.settings.tls_cert, deployment.settings.tls_key
    if certificate and key:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(deployment.folder / certificate, deployment.folder / key, password="")
        except OSError as error:
            raise SetupError(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
            ) from None


def install(deployment: Deployment, files: Mapping[str, bytes]) -> None:
    """Readable by nginx's user in a container. The state folder around it is private."""
    tls = deployment.state / "tls"
    shutil.rmtree(tls, ignore_errors=True)
    tls.mkdir()
    tls.chmod(0o755)
    for name, content in files.items():
        (tls / name).write_bytes(content)
        (tls / name).chmod(0o644)


def is_installed(deployment: Deployment) -> bool:
    return read(deployment) == installed(deployment)


def installed(deployment: Deployment) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in deployment.state.glob("tls/*")}


def read(deployment: Deployment) -> dict[str, bytes]:
    sources = {"tls.crt": deployment.settings.tls_cert, "tls.key": deployment.settings.tls_key}
    return {name: (deployment.folder / source).read_bytes() for name, source in sources.items() if source}
