"""What the machine offers, and where each worker goes."""
