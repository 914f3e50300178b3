"""One thin adapter for each framework, and `attach`, which picks among them."""
