"""The launch for paged caches, and for a few queries against many keys."""
