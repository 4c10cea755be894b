"""Makes a plan and a computation from one call."""
