"""Jinja2 templates, a folder per target. Installed as streampack.templates."""
