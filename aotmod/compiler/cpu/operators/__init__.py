"""The closed table of ATen operators that have primitives. All others stay ATen calls."""
