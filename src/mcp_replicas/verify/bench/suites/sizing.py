"""What Redis and nginx spend on a call as replicas are added. Few cores cannot show scaling, but they show this."""

from ..bench import Bench
from ..measures import repeating
from ..requests import counter
from ..results import NGINX_CPU, REDIS_CPU, REPLICA_CPU, Result
from ..setups import OURS
from ..tables import number, table

SETUPS = [OURS.but(name=f"{count} replica{'s' * (count > 1)}", replicas=count) for count in (1, 2, 4, 8)]


def run(bench: Bench) -> None:
    bench.compare("by-replicas", "a modern counter call, ours only", SETUPS, repeating(counter()))


def derive(result: Result) -> list[dict[str, float]]:
    """If each replica had a core of its own, and were as busy and so as efficient as the single one was."""
    per_core = 1e6 / result.median(SETUPS[0].name, REPLICA_CPU)
    return [
        {
            "replicas": setup.replicas,
            "calls a second": (rate := per_core * setup.replicas),
            "Redis cores": rate * result.median(setup.name, REDIS_CPU) / 1e6,
            "nginx cores": rate * result.median(setup.name, NGINX_CPU) / 1e6,
        }
        for setup in SETUPS
    ]


def derived_table(rows: list[dict[str, float]]) -> str:
    title = "Sizing, DERIVED from CPU per call and not measured. A replica has a core; Redis can use only one."
    return table(title, [list(rows[0]), *([number(value) for value in row.values()] for row in rows)])
