"""The error that users are meant to read."""


class FarlError(Exception):
    """A problem that the user can fix. Its message names the cause and the cure."""
