"""Looking at a job from outside: `doctor` before it starts, and `status` while it runs."""
