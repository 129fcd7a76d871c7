"""Six experiments on real servers, which show how one MCP process and several differ.

demo          `main`, which performs them and prints each with its lesson
experiments   the experiments, listed in `EXPERIMENTS` at the end
servers       the servers that they start
"""
