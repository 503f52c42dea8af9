"""Shows a run of the radiance field in a browser. `following` and `frames` need no viser."""
