"""Shows a run of the radiance field in a browser. Only `server` needs viser."""
