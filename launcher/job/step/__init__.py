"""One optimizer step, on one rank or on several."""
