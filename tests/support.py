"""What tests of several layers share."""

from attnloom.backends import prepared, registry


def forget_choices():
    """The next call checks its arguments, chooses its back end and warns anew."""
    prepared.prepare.cache_clear()
    registry.warn_once.cache_clear()
