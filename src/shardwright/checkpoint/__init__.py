"""A checkpoint in no particular format: its state, its manifest, and what the frameworks put around it."""
