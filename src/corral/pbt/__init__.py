"""Population-based training as pure functions: scores and settings in, copies and mutations out."""
