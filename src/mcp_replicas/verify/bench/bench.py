"""Runs cases: the contenders take turns, so that a machine's changing mood falls on all alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec

from ..client.blocking_http import NotSent
from .deployment import Deployment, deploy
from .measures import Measure, Preparation
from .requests import CheckFailed
from .results import Result
from .setups import Setup
from .tables import case_table

WARM_UP_SECONDS = 1
FAULTS = (CheckFailed, NotSent, OSError)

Contenders = Callable[[ExitStack], Mapping[str, Measure]]
"""Starts what a case needs, to be stopped by the stack."""


@dataclass(frozen=True)
class Bench:
    suite: str
    runs: int
    seconds: float
    only: str = ""
    warms_up: bool = True
    results: list[Result] = field(default_factory=list)

    def compare(self, case: str, method: str, setups: Sequence[Setup], prepare: Preparation) -> None:
        def contenders(stack: ExitStack) -> dict[str, Measure]:
            return {name: prepare(deployment) for name, deployment in deploy_all(stack, setups).items()}

        self.take_turns(case, method, contenders)

    def take_turns(self, case: str, method: str, contenders: Contenders) -> None:
        if self.only not in case:
            return
        with self._recording(case, method) as result, ExitStack() as stack:
            measures = list(contenders(stack).items())
            for name, measure in measures if self.warms_up else ():
                with blaming(name):
                    measure(min(self.seconds, WARM_UP_SECONDS))
            for run in range(self.runs):
                for name, measure in reversed(measures) if run % 2 else measures:
                    with blaming(name):
                        result.add(name, measure(self.seconds))

    @contextmanager
    def _recording(self, case: str, method: str) -> Iterator[Result]:
        self.results.append(result := Result(self.suite, case, method))
        try:
            yield result
        except FAULTS as error:
            result.runs, result.failure = {}, str(error) or repr(error)
        print(case_table(result), end="\n\n", flush=True)


@contextmanager
def blaming(contender: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise CheckFailed(f"{contender}: {str(error) or repr(error)}") from None


def deploy_all(stack: ExitStack, setups: Sequence[Setup]) -> dict[str, Deployment]:
    if not find_spec("fastmcp") and any(setup.app == "fastmcp" for setup in setups):
        print("FastMCP is not installed, so it is skipped.")
        setups = [setup for setup in setups if setup.app != "fastmcp"]
    with ThreadPoolExecutor() as pool:
        return {started.setup.name: started for started in pool.map(stack.enter_context, map(deploy, setups))}
