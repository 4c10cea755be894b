"""Makes a build from a computation. Knows none of the user's objects."""
