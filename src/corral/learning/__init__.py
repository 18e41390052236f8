"""Networks, losses and algorithms, all over a leading member axis. Nothing here knows of processes.

Only the modules that the torch engine needs import torch, and only when it is chosen.
"""
