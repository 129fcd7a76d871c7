"""What is measured. A suite is a function that puts its cases to a `Bench`."""

from . import core

SUITES = {"core": core.run}
