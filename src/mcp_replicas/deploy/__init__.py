"""Runs nginx, the replicas and Redis, on Docker or as local processes."""
