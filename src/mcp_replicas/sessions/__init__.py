"""Legacy clients' sessions, and change notifications for all clients. The HTTP side of both is in transport/.

A *session* holds a client's handshake, log level, subscriptions and state. It has one *standalone* stream, its GET
stream. That has a *log*, so that a client can resume it, and at most one *reader*, the open response that sends from
the log. A call's stream has a log of its own, which is in execution/. memory_logs.py keeps both kinds in memory.

`Sessions` in session.py is the interface, and the profile chooses one of two stores:

| A session is | in `sticky`: memory.py | in `shared`: redis.py, and these in redis/scripts/ |
|---|---|---|
| created | by `create`, as an object in one process | by create_session.lua, as one hash |
| found | by `find`, which notes the time | by find_session.lua, which puts off the hash's expiry |
| expired | by `expire_idle`; `find` ignores it before | by Redis itself; expire_sessions.lua gives back its quotas |
| deleted | by `delete` | by delete_session.lua |

Each worker calls `expire_idle` once a second.

In `sticky`, nginx sends all of a session's requests to the one process that has it. In `shared` any worker may get
one, so what concerns another worker travels there as a *signal* (signals.py):

- Readers and requests to the client are named `<worker>.<number>`. So a client's reply to a request, or the news that
  a reader's log has more, goes straight to that worker's inbox in Redis.
- Nobody knows where a session's calls are running. So a cancellation, or the session's end, is broadcast to all.

A *change* says that a list or a resource has changed. It belongs to no session: every worker gets every change, and
each of its streams picks those that its client wants (changes.py).
"""
