"""Steps a worker's single envs in turn."""
