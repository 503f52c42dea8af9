from collections.abc import Iterable, Sequence

_NAMES_SHOWN = 5


class UserError(Exception):
    """A mistake in the user's config, data or command. It is shown without a traceback and never retried.

    The message names the file, key or record at fault, and the fix.
    """


class Diverged(UserError):
    """The loss has stopped being finite. In a pruned sweep, that ends the run as pruned."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice closest to a misspelt word, or else all of them."""
    import difflib

    options = sorted(choices)
    if close := difflib.get_close_matches(str(word), options, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(options[:30])}." if options else "There is none to choose from."


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
