"""Decides a run's settings, and where it learns, before anything is built."""
