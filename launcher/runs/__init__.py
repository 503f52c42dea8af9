"""The run directory, which is the whole truth about a run, and the protocol of the processes that share it."""
