"""A policy joined to simulators yields fragments."""
