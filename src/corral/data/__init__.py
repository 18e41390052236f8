"""What crosses between a worker and its parent: spaces, shared arrays, steps and messages."""
