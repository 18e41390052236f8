"""`corral.Algorithm`, and the learners that run a subclass of it for a whole population."""
