"""Builds and steps simulators inside a worker.

A worker may be any Python from 3.8 on, without Corral installed. So this package and `data` need only the
standard library and NumPy, import each other's modules relatively, and send plain data.

A worker begins in `start.py` and answers requests in `serve.py`. They go to a `Host` (`single/`), which steps
single envs in turn, or to a `BatchedHost` (`batched/`). Both write the arrays of `data/steps.py`.
"""
