"""Which of the settings that earlier shells gave still hold, and which may never just disappear."""

import os
import sys
from collections.abc import Collection, Mapping

from ..errors import SetupError
from ..settings import PREFIX, Settings

PROFILE = f"{PREFIX}PROFILE"

# Without one of these, the stack would come back open, or seem to have lost its data.
_OUTLASTING_DOWN = tuple(PREFIX + start for start in ("TOKENS", "JWKS_", "JWT_", "TLS_", "REDIS_", "NAME"))


def shell_settings() -> dict[str, str]:
    return settings_in(os.environ)


def settings_in(variables: Mapping[str, str]) -> dict[str, str]:
    """Settings get their proper case, and an empty one counts as unset."""
    return {
        name.upper(): value for name, value in variables.items() if name.upper().startswith(PREFIX) and value.strip()
    }


def outlasting_down(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if name.startswith(_OUTLASTING_DOWN)}


def full_names(arguments: Collection[str]) -> set[str]:
    """The settings that the arguments of `--unset` name, with or without the prefix."""
    names = {name.upper().removeprefix(PREFIX) for text in arguments for name in text.replace(",", " ").split()}
    for name in names:
        if "=" in name:  # what follows may be a secret
            raise SetupError("--unset takes a setting's name, without a value")
        if name.lower() not in Settings.model_fields:
            raise SetupError(f"--unset {name}: no such setting")
    return {PREFIX + name for name in names}


def merge(
    earlier: Mapping[str, str],
    given: Mapping[str, str],
    unset: Collection[str],
    files_then: Mapping[str, str] | None,
    files_now: Mapping[str, str],
) -> dict[str, str]:
    """The settings that go before those of .env: the `given` ones, and the `earlier` ones that still hold.

    An earlier one holds until it is unset or its line in .env is edited, so that the newest word counts.
    Where .env is overruled or takes over, the user is told.
    """
    for name in unset:
        if name in given:
            raise SetupError(f"{name} is both given and unset. Remove it from this shell.")
        if name in files_now and name not in earlier:
            raise SetupError(f"{name} is set in .env. Delete its line there first.")
    kept = {}
    for name, value in earlier.items():
        is_edited = files_then is not None and name in files_now and files_now[name] != files_then.get(name)
        if name in given:
            continue
        if name not in unset and not is_edited:
            kept[name] = value
        elif files_now.get(name, value) != value:
            _say(f"{name} now comes from .env. The value from an earlier command is forgotten.")
    for name, value in (kept | dict(given)).items():
        if files_now.get(name, value) == value or name == PROFILE:
            continue
        if name in given:
            _say(f"{name} in this shell hides another value in .env.")
        else:
            _say(f"{name} from an earlier shell hides another value in .env. For that one: {_how_to_unset([name])}")
    return kept | dict(given)


def refuse_silent_loss(old: Settings, new: Settings, unset: Collection[str]) -> None:
    """Auth, TLS and the place of the data go only when `--unset` names them. Changing them needs no such word."""
    guarded = ["tls_cert", "tls_key", "redis_url", "name"]
    if not new.has_auth:
        guarded += ["tokens", "jwks_url"]
    if new.jwks_url:
        guarded += ["jwt_scopes"]
    gone = [name for name in guarded if name not in new.model_fields_set and getattr(old, name) != getattr(new, name)]
    missing = [PREFIX + name.upper() for name in gone if PREFIX + name.upper() not in unset]
    if missing:
        raise SetupError(
            f"This stack had {' and '.join(missing)}, which neither .env nor the shell gives now. Nothing was changed. "
            f"Put that back, or to do without: {_how_to_unset(missing)}"
        )


def _how_to_unset(names: Collection[str]) -> str:
    listed = ",".join(name.removeprefix(PREFIX) for name in names)
    return f"`mcp-replicas up --unset {listed}` or `make up UNSET={listed}`"


def _say(note: str) -> None:
    print(note, file=sys.stderr)
