"""Traces foreign calls: of clocks, of NumPy and of random generators. Each is a link, which every call runs again."""
