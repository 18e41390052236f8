"""Turns a game of several agents into one env."""
