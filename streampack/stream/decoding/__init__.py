"""Producing plain bytes from the layouts of model/layouts.py."""
