"""Many idle sessions."""

from . import wrk
from .deployment import Deployment
from .requests import INITIALIZE, CheckFailed

MANY = 100_000
MANY_FOR_A_PEER = 10_000  # the SDK's default cap
MOST_SECONDS = 300


def leave_idle(deployment: Deployment, *, room: int) -> int:
    """Does whole handshakes up to the contender's cap, less `room`. Returns how many."""
    wanted = (MANY if deployment.setup.app == "ours" else MANY_FOR_A_PEER) - room
    opened, _ = wrk.load(deployment.port, [INITIALIZE], MOST_SECONDS, most=wanted)
    if opened != wanted:
        raise CheckFailed(f"only {opened:,} of {wanted:,} sessions were opened in {MOST_SECONDS} s")
    return opened
