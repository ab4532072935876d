"""The command line, a thin layer over streampack.commands."""
