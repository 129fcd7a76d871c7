"""What the users do, as decided from a plan and a first look at the server."""

from dataclasses import dataclass, field
from typing import Any

from ..checker.history import ADD, CONFIRMED_ADD, NEW_ORDERS, PLACE_ORDER, READ, SESSION_ADD, STORED_ADD
from ..client.protocol import Era
from ..client.target import Target


@dataclass(frozen=True)
class Workload:
    """Plain JSON values only, since it travels to Locust's processes."""

    url: str
    headers: dict[str, str] = field(repr=False)
    ca_file: str | None
    eras: list[Era]
    arguments: dict[str, Any]
    """For the counter service, the name of this run's counter."""
    tool: str | None = None
    """None stands for the counter service."""
    routing: dict[str, str] = field(default_factory=dict)
    """The headers that a modern call of `tool` must carry."""
    extras: list[str] = field(default_factory=list)
    """Which tools beyond `counter` and `read_counter` to call where a user can."""

    def endpoint(self) -> Target:
        return Target(self.url, self.headers, self.ca_file)

    def mix(self, era: Era, *, in_session: bool, confirms: bool) -> list[str]:
        """The tools that one user picks from, each as often as its weight."""
        if self.tool:
            return [self.tool]
        tools = [ADD] * 8 + [READ]
        tools += [tool for tool in (STORED_ADD, *NEW_ORDERS) if tool in self.extras] * 2
        if in_session and SESSION_ADD in self.extras:
            tools += [SESSION_ADD] * 2
        if confirms and CONFIRMED_ADD in self.extras and (in_session or era == "modern"):
            tools += [CONFIRMED_ADD] * 2
        return tools

    def arguments_for(self, tool: str, order: str) -> dict[str, Any]:
        if order and tool == PLACE_ORDER:
            return {"name": order, "counter": self.arguments["name"]}
        if order:
            return {"name": order}
        return {} if tool == SESSION_ADD and not self.tool else self.arguments
