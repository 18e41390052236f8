"""Population-based training: its rules, its rounds, and populations of several commands."""
