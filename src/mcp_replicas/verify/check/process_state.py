"""Does the tool count in one place, or once in every process?"""

import asyncio

from .calls import Batch, Tool, call_in_turn
from .client import Client
from .counting import Series, is_one_count, suspected_steps, tallies_go_on
from .series import series_in
from .verdict import Verdict, finding, passed, skipped


async def check_process_state(tool: Tool, clients: list[Client], batch: Batch, batch_seconds: float) -> Verdict:
    if batch.problem:
        return skipped(batch.problem)
    series = series_in(batch.results)
    suspects = [(place, step) for place, values in series.items() for step in suspected_steps(values)]
    if suspects:
        # A clock that moved during the calls moves further during a pause twice as long. A count stands still.
        await asyncio.sleep(min(2 * batch_seconds, clients[0].wire.seconds_left))
        more = await call_in_turn(tool, clients * 2)
        if more.problem:
            return skipped(more.problem)
        later = series_in(more.results)
        for place, step in suspects:
            if place in later and tallies_go_on(series[place], later[place], step):
                return _kept_per_process(tool, place, series[place], later[place])
    for place, values in series.items():
        if is_one_count(values):
            return passed(f"{len(values)} calls of {tool.name} counted {_listed(values)} in {place}")
    return skipped(f"No number in the results of {tool.name} moves by one step a call, so they show no state")


def _kept_per_process(tool: Tool, place: str, before_pause: Series, after_pause: Series) -> Verdict:
    return finding(
        f"{tool.name} keeps its state in each process, so the answer depends on the replica",
        f"Calls made one after another gave {_listed(before_pause)} in {place}",
        f"After a pause, they went on with {_listed(after_pause)}",
        fix="Move the state to a store that all replicas share, such as Redis (mcp-replicas: Counter or Store).",
    )


def _listed(values: Series) -> str:
    return ", ".join(f"{value:.15g}" for value in values)
