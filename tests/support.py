"""What tests of several layers share."""

from attnloom.frontends import base
from attnloom.frontends.torch import recent


def forget_choices():
    """The next call checks its arguments and chooses its back end anew."""
    base._prepare.cache_clear()
    recent.forget()
