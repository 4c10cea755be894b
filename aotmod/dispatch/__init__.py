"""Deals with a miss: looks in memory, then on disk, then builds."""
