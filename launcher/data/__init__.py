"""Going on in a user's loader or stream, from the middle of an epoch."""
