"""The run directory, which is the whole truth about a run. Reading one needs only the standard library."""
