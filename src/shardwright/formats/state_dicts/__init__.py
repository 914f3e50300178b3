"""What the formats that store PyTorch state dicts share: DCP, per-rank files, and the frameworks' FSDP folders.

Each turns its files into a tree: nested dicts whose leaves are whole Tensors or inert values. `contents` interprets it.
"""
