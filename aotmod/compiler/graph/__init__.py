"""Captures, stores and partitions graphs. Knows none of the user's objects."""
