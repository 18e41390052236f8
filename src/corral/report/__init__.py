"""The HTML page about some runs, and its charts."""
