"""What lies around the shards: run folders, `latest`, and the files of each framework."""
