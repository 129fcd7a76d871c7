"""The load test: Locust users record a history of calls, and a checker judges it."""
