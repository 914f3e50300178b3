"""Whether a save is whole: by its structure, by its checksums, and by its values."""
