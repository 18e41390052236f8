"""Networks in torch, as pure functions of parameters [P, size] that are stacked over the members."""
