"""What ``tools/train.py`` and ``tools/test.py`` add to mmengine's Runner. Internal."""

__all__: list[str] = []


class UsageError(Exception):
    """A mistake in the command or its files, to be shown without a traceback."""
