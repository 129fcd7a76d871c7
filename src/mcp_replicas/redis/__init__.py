"""A worker's connections to Redis: `Link` for commands, `Mailbox` for what other workers say."""
