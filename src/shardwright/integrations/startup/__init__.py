"""A folder for `PYTHONPATH`, so that Python runs its `sitecustomize` in each process that a launcher starts."""
