"""Writes one member's policy as ONNX, TorchScript or C. Each is a recording of the module in `actor.py`."""
