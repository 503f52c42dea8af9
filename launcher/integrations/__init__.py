"""Callbacks that make another library's trainer a rank of a run. Each module imports its library."""
