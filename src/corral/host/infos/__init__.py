"""Reads, sums up and packs the numbers in infos."""
