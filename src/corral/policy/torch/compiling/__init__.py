"""Repeats a function of tensors without its Python: as a C++ program on the CPU, and as a CUDA graph on a GPU."""
