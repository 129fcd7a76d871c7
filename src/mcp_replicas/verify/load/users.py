"""The Locust users."""

import time
from typing import ClassVar

from locust import User, task

from ..checker.history import CONFIRMED_ADD, Call, HistoryWriter
from ..client.blocking import McpClient
from ..client.protocol import Era
from ..client.target import Target
from .caller import Caller
from .workload import Workload

# A refused connection fails in microseconds. Without a pause, an outage would fill the history and take a whole core.
PAUSE_AFTER_ERROR = 0.05


class McpUser(User):
    abstract = True
    speaks: ClassVar[Era]
    confirms: ClassVar[bool] = False
    workload: ClassVar[Workload]
    endpoint: ClassVar[Target]
    history: ClassVar[HistoryWriter]
    leaving = False

    @task
    def call_until_stopped(self) -> None:
        """One long task, because Locust kills a user that it finds between tasks, by when a call may have left."""
        caller = Caller(self.workload, McpClient(self.endpoint, self.speaks, confirms=self.confirms))
        while not self.leaving:
            call = caller.step()
            self.record(call)
            time.sleep(0 if call.outcome == "ok" else PAUSE_AFTER_ERROR)
        for call in caller.finish_orders():
            self.record(call)
        if farewell := caller.leave():
            self.record(farewell)

    def stop(self, force: bool = False) -> bool:
        self.leaving = True
        return bool(super().stop(force))

    def record(self, call: Call) -> None:
        self.history.add(call)
        self.environment.events.request.fire(
            request_type=call.era,
            name=call.tool,
            response_time=(call.end - call.start) * 1000,
            response_length=0,
            exception=call.error or None,
        )


class ModernUser(McpUser):
    speaks = "modern"
    weight = 2


class LegacyUser(McpUser):
    speaks = "legacy"
    weight = 2


class ConfirmingModernUser(McpUser):
    speaks = "modern"
    confirms = True


class ConfirmingLegacyUser(McpUser):
    speaks = "legacy"
    confirms = True


def users_for(workload: Workload, history: HistoryWriter) -> list[type[User]]:
    McpUser.workload, McpUser.endpoint, McpUser.history = workload, workload.endpoint(), history
    return [
        user
        for user in (ModernUser, LegacyUser, ConfirmingModernUser, ConfirmingLegacyUser)
        if user.speaks in workload.eras and (CONFIRMED_ADD in workload.extras or not user.confirms)
    ]
