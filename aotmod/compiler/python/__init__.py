"""Runs the user's Python once, from rewritten code, and records what it reads and writes. Knows no tensors."""
