"""Plans and builds as plain, serialisable data. Imports the standard library only."""

VERSION = "0.1.0"
