"""Legacy sessions: their records, the logs of their streams, and signals about them between workers."""
