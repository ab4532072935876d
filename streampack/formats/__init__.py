"""Byte-level codecs that sources and targets share."""
