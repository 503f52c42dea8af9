"""A user's own training loop as a rank of a run: `Session`, and what the callbacks share with it."""
