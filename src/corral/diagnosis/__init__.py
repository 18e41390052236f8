"""Checks the machine, runs trials, and prints only fixes that it can stand behind."""
