"""Inside a job: saving, resuming and watching a DeepSpeed engine."""
