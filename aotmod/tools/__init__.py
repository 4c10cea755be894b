"""``explain``, ``verify`` and ``benchmark``."""
