"""The release, which the package's metadata and the keys of compiled kernels share."""

__version__ = "0.2.0"
