"""The errors that users are meant to read."""


class LesionError(Exception):
    """The job cannot be done. The message names the cause and the way out."""


class UnreadableImage(LesionError):
    """These bytes will never decode to a usable picture."""
