"""`Counter` and `Store`, and the two places where their values live."""
