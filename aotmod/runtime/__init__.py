"""Runs plans and builds. Imports neither Dynamo nor Inductor."""
