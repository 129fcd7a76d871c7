"""How one deployment differs from the last, and whether replicas of the two can serve side by side."""

from ..errors import SetupError
from ..settings import PREFIX
from . import certificate
from .deployment import Deployment
from .remembered import PROFILE

_NGINX_READS_IT = "nginx reads it only when it starts"
_SPLITS_THE_DATA = "old and new replicas would each have data of their own"
_NEEDS_UP = {
    "profile": "old and new replicas would not know each other's sessions",
    "name": _SPLITS_THE_DATA,
    "redis_url": _SPLITS_THE_DATA,
    "record_seconds": "a replica could repeat a call whose record another has let expire",
    "bind": _NGINX_READS_IT,
    "tls_cert": _NGINX_READS_IT,
    "tls_key": _NGINX_READS_IT,
    "replica_timeout": _NGINX_READS_IT,
}


def between(old: Deployment, new: Deployment) -> list[str]:
    """A phrase for each difference. Variables appear by name only, since their values may be secrets."""
    found = [
        f"{name} from {getattr(old, name)} to {getattr(new, name)}"
        for name in ("runtime", "profile", "replicas", "port")
        if getattr(old, name) != getattr(new, name)
    ]
    if old.ha != new.ha:
        found.append("HA turned on" if new.ha else "HA turned off")
    if old.project != new.project:
        found.append("the server")
    elif (old.code, old.dependencies) != (new.code, new.dependencies):
        found.append("the project's files")
    implied = {PROFILE, f"{PREFIX}WORKERS"} if (old.profile == "sticky") != (new.profile == "sticky") else {PROFILE}
    for name in sorted({*old.environment, *new.environment} - implied):
        if name not in new.environment:
            found.append(f"{name} removed")
        elif name not in old.environment:
            found.append(f"{name} added")
        elif old.environment[name] != new.environment[name]:
            found.append(name)
    return found


def needs_restart(old: Deployment, new: Deployment) -> bool:
    """Whether `up` has more to do than to scale. Of replicas without a revision, too little is known to say no."""
    differences = between(old, new.model_copy(update={"replicas": old.replicas}))
    return bool(differences) or not old.revision or not certificate.is_installed(new)


def refuse_unsafe_mix(old: Deployment, new: Deployment) -> None:
    """During a rollout, any call may reach a replica of either deployment."""
    before, after = old.settings, new.settings
    if before.has_auth and not after.has_auth:
        raise SetupError("This rollout would turn auth off. If you mean that, use `up`.")
    for name, reason in _NEEDS_UP.items():
        if getattr(before, name) != getattr(after, name):
            raise SetupError(f"{PREFIX}{name.upper()} has changed, which needs `up`, not a rollout: {reason}.")
    if before.state_keys[0] not in after.state_keys or after.state_keys[0] not in before.state_keys:
        raise SetupError(
            f"With this {PREFIX}STATE_KEYS, old and new replicas would refuse each other's requestState. "
            "Roll out the new key in last place, then in first place, and then alone. Or use `up`."
        )
