"""Rolls loops. One that ends by a value becomes a repeated stretch of the chain: see while_loops.py.

A ``for`` of known length, ``aotmod.scan`` and a recurrent layer each pass a step function to ``scan_tracing.loop``,
which records one loop operator. To add one:
- A new iterable for ``for`` statements gets a handler in lazy_sequences.py, which returns a ``LazySequence``.
- A new use of the loop index goes in iterations.py, and a new use of a list that a loop fills in stacked_lists.py.
- A function that loops by itself gets a file like rnn.py, whose ``HANDLERS`` are added to those of trace/handlers.py.
"""
