"""Keeps plans and builds on disk: in the cache, and in artifacts."""
