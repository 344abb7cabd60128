"""The library's own exceptions."""


class TraceError(TypeError):
    """A mask or score function does something that cannot become a kernel."""


class UnsupportedError(ValueError):
    """The call is well formed, but the chosen back end or transform cannot run it."""
