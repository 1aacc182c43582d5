"""A node: somewhere to run commands and read results."""
