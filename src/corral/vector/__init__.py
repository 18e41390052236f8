"""The Gymnasium face of the pool."""
