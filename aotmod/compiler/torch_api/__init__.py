"""The compiler's contacts with torch's internals."""
