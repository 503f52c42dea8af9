"""What the commands do. `launcher` exports the few of these that scripts may use."""
