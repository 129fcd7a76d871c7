"""A worker's two connections to Redis: `Link` for commands, `Mailbox` for what other workers say."""
