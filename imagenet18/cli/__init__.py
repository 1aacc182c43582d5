"""The command line. Each command parses its arguments, calls `runs`, and shows the result."""
