"""The files that people write to start a job: DeepSpeed and Accelerate configs, and hostfiles."""
