"""The one error that the command line reports without a traceback."""


class InputError(Exception):
    """A file or option that the user can fix. The message is one line and names it."""
