"""One module for each command, named after it. Each has a click command called `command`."""
