"""Holds the rules that turn ATen operators into primitives. An operator with no rule stays an ATen call.

To add a fused operator, write its rule in the file of its family:

- pointwise.py or activations.py, if it is elementwise: one formula over ``Expr``, under ``@elementwise``.
- reductions.py (sums, softmax, losses), norms.py, movement.py (factories, copies, padding), indexing.py, windows.py
  (pooling), resizing.py, convolutions.py, linear.py (products, attention) or eight_bit.py (quantised products): a
  function under ``@rule``, from translator.py. It calls the ``Translator``'s ``read``, ``reduce`` and ``write``, or
  leaves a case by ``require``.

Fusion needs nothing more. A new file must be listed below, and a new scalar operation implemented in
../llvm/elements.py. Add the operator to tests/compiler/cpu/test_random_graphs.py, which compares it with ATen.
"""

__all__ = ["activations", "convolutions", "indexing", "linear", "movement", "norms", "pointwise", "reductions"]
__all__ += ["eight_bit", "resizing", "windows"]
