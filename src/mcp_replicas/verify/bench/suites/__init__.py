"""What is measured. A suite is a function that puts its cases to a `Bench`."""

from . import commands, core, memory, sizing, wide

SUITES = {"core": core.run, "memory": memory.run, "wide": wide.run, "sizing": sizing.run, "commands": commands.run}
