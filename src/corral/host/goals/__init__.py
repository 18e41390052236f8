"""Asks envs about other goals, for hindsight."""
