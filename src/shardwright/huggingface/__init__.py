"""What transformers' `from_pretrained` expects of a folder, known without importing it."""
