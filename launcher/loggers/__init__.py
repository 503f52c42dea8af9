"""Sends a run's curves to trackers, each from a process of its own that follows the run's files."""
