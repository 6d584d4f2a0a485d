"""Errors whose message is written for the user, and is shown without a traceback."""


class RlqualError(Exception):
    """Something went wrong that the message explains in full."""


class InputError(RlqualError):
    """A file, flag or value cannot be used. The message names it, and the fix."""
