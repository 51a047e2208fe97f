"""It has PyTorch's private name, because programs import `default_collate` from `_utils.collate`."""
