"""The responses that stay open: a session's GET stream, the resumed stream of a call, and modern subscriptions."""
