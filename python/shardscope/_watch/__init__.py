"""`watch` and its callbacks. Only this package imports PyTorch as it loads."""
