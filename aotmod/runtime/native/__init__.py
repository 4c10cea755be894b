"""The loader of native code, and the C++ that runs."""
