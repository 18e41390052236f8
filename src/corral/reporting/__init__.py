"""Statistics over seeds, comparisons of runs, and the HTML page about them."""
