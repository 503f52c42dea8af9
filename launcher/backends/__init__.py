"""Forwards the commands and pickles of jobs that the first release queued. Nothing else uses it."""
