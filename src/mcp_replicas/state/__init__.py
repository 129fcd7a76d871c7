"""`Counter` and `Store` (handles.py), and the two backends that hold their values: memory and Redis."""
