"""`path/server.py:name` or `package.module:name`: where the user's server is."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ..errors import SetupError


@dataclass(frozen=True)
class AppSpec:
    """This names a server by its file or module, and by the attribute that holds it. Parsing imports nothing."""

    source: str
    attribute: str

    @classmethod
    def parse(cls, text: str, folder: Path) -> "AppSpec":
        source, attribute = text, "mcp"
        if ":" in text and not text.endswith(".py"):
            source, _, attribute = text.rpartition(":")
        source = os.path.expanduser(source)
        spec = cls(source, attribute)
        if spec.is_file and not (folder / source).is_file():
            raise SetupError(f"APP {text!r}: there is no file {folder / source}")
        if not attribute.isidentifier() or not (spec.is_file or all(map(str.isidentifier, source.split(".")))):
            raise SetupError(f"APP {text!r} must look like path/server.py:mcp or package.module:mcp")
        return spec

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def load(self) -> object:
        """Imports it as `python -m` would, so that its sibling modules and relative imports work."""
        sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "src")]
        name = self.source
        if self.is_file:
            file = Path(self.source).resolve()
            root, name = file.parent, file.stem
            while (root / "__init__.py").exists() and root.parent != root:
                root, name = root.parent, f"{root.name}.{name}"
            sys.path[:0] = [str(root), str(file.parent)]
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            hint = "" if f"{name}.".startswith(f"{error.name}.") else " (list it in requirements.txt or pyproject.toml)"
            raise SetupError(f"APP {self.source!r}: {error}{hint}") from None
        if self.is_file and Path(module.__file__ or "").resolve() != file:
            raise SetupError(f"APP {self.source!r} has the name of the module {name!r}: rename the file")
        if not hasattr(module, self.attribute):
            raise SetupError(f"APP {self.source!r} has no attribute {self.attribute!r}")
        return getattr(module, self.attribute)
