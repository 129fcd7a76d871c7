"""What the contenders' replicas run. Each app reads its `Contender` from the environment.

`tools` builds the one MCP server. `ours` and `peers` give it state and serve it, and `floor` is the least that any
Python server could do.
"""
