"""Looking into a user's objects for state that no state dict holds."""
