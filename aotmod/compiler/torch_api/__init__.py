"""Every private torch name that the compiler uses."""
