"""Builds envs, and checks what every kind of them gives."""
