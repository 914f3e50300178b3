"""One module or package for each command. They return typed results and never print."""
