"""Bytes: where they are read from, and the one way that they are committed."""
