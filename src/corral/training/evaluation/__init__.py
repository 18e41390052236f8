"""Scores policies on fresh episodes, alone or against each other."""
