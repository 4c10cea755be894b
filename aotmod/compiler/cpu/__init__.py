"""The CPU back end: a typed graph becomes primitives, which are fused, given memory and compiled by LLVM."""
