"""One rank of any run: its saved state, the vote, checkpoints, survivors' saves and metrics. rank.py is the way in."""
