"""Builds and steps simulators inside a worker.

A worker may be any Python from 3.8 on, without Corral installed. So this package needs only the standard
library and NumPy, imports its own modules relatively, and sends plain data.

A worker begins in `start.py` and answers requests in `serve.py`. They go to a `Host` (`envs/single.py`), which steps
single envs in turn, or to a `BatchedHost` (`envs/batched.py`). Both write the arrays of `data/steps.py`.
"""
