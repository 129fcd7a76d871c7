"""One replica: the ASGI app, its workers, and what stands before the transport."""
