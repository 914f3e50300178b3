"""Programs that generate or check parts of the package. They need the development environment."""
