"""Deep Q-networks (Mnih et al. 2015), written on `corral.Algorithm`."""
