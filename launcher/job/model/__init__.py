"""The job as a module: its hooks, its modes, and parameters that change while it trains."""
