"""The load test's judge: a pure function from a history of calls to a verdict. It does no I/O and reads no clock.

As in Jepsen, each call in the history is ok (applied), failed (certainly not applied) or unknown (perhaps applied, now
or later). The checker asks whether one correct server could have given these answers. docs/checker.md lists the rules.

- `history` is the input, and `findings` is the output.
- `checker.check` applies the rules.
- `rules` holds them: for a count that all users share, for each session's own count, for orders,
  which are keys that only one call writes, and for each call's progress and body.

`mcp-replicas check`, which examines a deployment without load, is another package: `check`.
"""
