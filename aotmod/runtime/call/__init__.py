"""The generated call: its guards and its effects."""
