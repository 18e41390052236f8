"""What algorithms are made of: learners, engines, returns and replay, all over a leading member axis.

Nothing here knows of processes or files. Only the modules that the torch engine needs import torch.
"""
