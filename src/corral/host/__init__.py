"""Builds and steps simulators inside a worker.

A worker may be any Python from 3.8 on, without Corral installed. So this package needs only the standard
library and NumPy, imports its own modules relatively, and sends plain data.
"""
