"""Starts, watches and replaces workers."""
