"""Each module looks for one family of mistakes and yields findings."""
