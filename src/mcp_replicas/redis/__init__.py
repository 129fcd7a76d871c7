"""A worker's connections to Redis: `RedisClient` for commands, `Subscriber` for what other workers say."""
