"""Plans and the one executor that runs them. A plan is a list of sources, each with a sink."""
