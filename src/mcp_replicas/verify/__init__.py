"""Tests a deployment from outside: the load test and its checker, the drills, `check`, the demo and the benchmark."""
