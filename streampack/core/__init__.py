"""The nouns that every other package uses: dtypes, tensors, models, options and formats."""
