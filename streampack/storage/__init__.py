"""Reading bytes: local files, and the codecs that several formats share."""
