"""Proximal policy optimisation (Schulman et al. 2017), and its asynchronous form."""
