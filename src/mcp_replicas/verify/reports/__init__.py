"""Turns a judged run into what a person reads: a summary for the terminal, an HTML page and JSON.

- `result` joins a run's verdict and figures, and words them for the terminal.
- `figures` computes the totals and latencies of a history.
- `report` writes the page and the JSON.
- `charts` draws SVG, for that page and for the benchmark.
"""
