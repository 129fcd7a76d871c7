"""The calls that a worker runs without a claim, in memory that gunicorn's master can read."""

import mmap
import secrets

_SLOT_BYTES = 32  # the length of nginx's request ids
_EMPTY = bytes(_SLOT_BYTES)


class UnclaimedCalls:
    """This lists a worker's unclaimed calls by id. Make it before the fork, so that the master shares it.

    A first attempt at a replayable call makes no claim, since most end at once. If one blocks the event loop instead,
    nginx's retry would find nothing and block a second worker. So the master claims these calls for a blocked worker.
    `worker` is the id of that worker.
    """

    def __init__(self, capacity: int) -> None:
        self.worker = secrets.token_hex(8)
        self._memory = mmap.mmap(-1, capacity * _SLOT_BYTES)
        self._free = [slice(start, start + _SLOT_BYTES) for start in range(0, len(self._memory), _SLOT_BYTES)]

    def name_of(self, call_id: str) -> str:
        """The attempt's name, which the master must be able to tell too."""
        return f"{self.worker}.{call_id}"

    def add(self, call_id: str) -> tuple[str, slice | None]:
        """Returns the attempt's name, and the slot to give to `remove`. There is none beyond `capacity` calls."""
        slot = self._free.pop() if self._free else None
        if slot:
            self._memory[slot] = call_id.encode().ljust(_SLOT_BYTES)
        return self.name_of(call_id), slot

    def remove(self, slot: slice) -> None:
        self._memory[slot] = _EMPTY
        self._free.append(slot)

    def call_ids(self) -> list[str]:
        slots = [self._memory[start : start + _SLOT_BYTES] for start in range(0, len(self._memory), _SLOT_BYTES)]
        return [slot.decode().strip() for slot in slots if slot != _EMPTY]
