"""Frozen, validated settings, one file per topic."""
