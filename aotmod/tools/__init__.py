"""The functions that give reports, and ``save``."""
