"""What all code inside a job shares: the ranks, how they agree, the attachment and its pending save."""
