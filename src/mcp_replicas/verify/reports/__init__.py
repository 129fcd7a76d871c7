"""Turns a judged run into what a person reads: a summary for the terminal, an HTML page and JSON.

- `result` computes a run's totals and latencies, joins them to its verdict, and words both for the terminal.
- `report` writes the page and the JSON.
- `charts` draws SVG, for that page and for the benchmark.
"""
