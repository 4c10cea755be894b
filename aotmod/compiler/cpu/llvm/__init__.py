"""Writes LLVM IR for the primitives, and compiles it."""
