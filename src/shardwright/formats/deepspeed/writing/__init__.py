"""Checkpoints as files to write: a save's state is freed from its layout, and then given another."""
