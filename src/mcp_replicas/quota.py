"""How callers share a limit, so that no one of them can use it up. link/prelude.lua applies the same rule in Redis."""

# A caller may hold this many times what is still free: one alone gets three quarters of a limit.
SHARE = 3


def has_room(held: int, total: int, amount: int, limit: int) -> bool:
    """Whether a caller that holds `held` may take `amount` more, when all callers together hold `total`."""
    return total + amount <= limit and held < SHARE * (limit - total)
