"""Whether a save is whole, as far as listings and pickles can tell. No tensor data is read here."""
