"""Runs a build: its executable, its autograd node, its loops, and the ATen reference."""
