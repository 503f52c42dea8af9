"""A rank's side of the protocol, with no Job in it: placement, signals, checkpoints, progress and metrics."""
