"""What the replicas run. Each reads its `Setup` from the environment."""
