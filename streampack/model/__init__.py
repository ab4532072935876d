"""What a model is: dtypes, lazy tensors, recipes and their kernels."""
