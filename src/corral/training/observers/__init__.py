"""What looks at each update: warnings, evaluation, videos and the metrics."""
