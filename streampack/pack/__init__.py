"""The output folder: data file, manifest, lock, commit, stamps and reader."""
