"""A call's identity across attempts, and what keeps it from taking effect twice."""
