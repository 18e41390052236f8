"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018), written on `corral.Algorithm`."""
