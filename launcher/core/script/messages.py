"""Prints launcher's own log messages in a script, and leaves the script's logging as it is."""

import logging


def show_messages(is_first: bool) -> logging.Handler:
    """Returns the handler, for `hide_messages`. Ranks other than the first show only errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s launcher: %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("launcher")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO if is_first else logging.ERROR)
    ours.propagate = False
    return handler


def hide_messages(handler: logging.Handler) -> None:
    ours = logging.getLogger("launcher")
    ours.removeHandler(handler)
    ours.setLevel(logging.NOTSET)
    ours.propagate = True
