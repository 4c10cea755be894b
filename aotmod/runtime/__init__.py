"""Runs plans and builds. By default, on the CPU, it needs neither Dynamo nor Inductor's compiler."""
