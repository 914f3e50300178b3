"""`python -m shardwright.selftest FOLDER`: tries Shardwright on this cluster, under the launcher that training uses."""
