class UserError(Exception):
    """A mistake in the user's config, data or command. It is shown without a traceback and never retried.

    The message names the file, key or record at fault, and the fix.
    """
