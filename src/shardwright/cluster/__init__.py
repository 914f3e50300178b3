"""Nodes with their own disks: who holds what, reads between ranks, replicas and the mirror."""
