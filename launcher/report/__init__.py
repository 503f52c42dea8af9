"""The HTML page about a run, or about several."""
