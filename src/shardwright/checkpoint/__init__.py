"""The lazy handle that `open_checkpoint` returns."""
