"""Six experiments on real servers, which show how one MCP process and several differ.

experiments   the experiments, listed in `EXPERIMENTS`, and `main`, which performs them
servers       the servers that they start
"""
