"""Runs plans and builds. On the CPU it needs neither Dynamo nor Inductor's compiler."""
