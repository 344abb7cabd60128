"""Decoding from a cache of pages: the public call, and a small owner of pages."""
