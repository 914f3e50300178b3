"""The command line: parses arguments, calls an operation, and renders its result."""
