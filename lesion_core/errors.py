"""The errors that users are meant to read."""

import errno


class LesionError(Exception):
    """The job cannot be done. The message names the cause and the way out."""


class UnreadableImage(LesionError):
    """These bytes will never decode to a usable picture."""


class UnreadableFile(LesionError):
    """A file could not be read from storage. The picture may be fine, and a retry may work."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(url, cause)
        self.url, self.cause = url, cause

    def __str__(self) -> str:
        return f"{self.url} cannot be read ({self.cause}). Fix that and run the command again."


class UnusableModel(LesionError):
    """A model's files are intact, but it cannot predict correctly here."""


class MissingResults(LesionError):
    """Stored results are absent or damaged. Planning again finds them and recomputes them."""


class NewerFormat(LesionError):
    """A later Lesionflow wrote this workspace or model."""


def describe(error: BaseException) -> str:
    """Turn any exception into a message for the user."""
    if isinstance(error, LesionError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full ({error.strerror}). Free some space and run the command again: "
            "all finished work is kept."
        )
    if any(type(raised).__module__.startswith("botocore") for raised in (error, error.__cause__)):
        return (
            f"Object storage failed: {str(error).rstrip('.')}. Check the bucket's name, "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error} (Set LESION_DEBUG=1 to see where.)"
