"""Works out what a command or a script would start. Nothing in it is ever run."""
