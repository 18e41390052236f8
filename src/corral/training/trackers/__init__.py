"""Sends a run's settings and metrics to the trackers that `log_to` names."""
