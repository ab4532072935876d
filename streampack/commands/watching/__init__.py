"""`watch`: build at once, and again whenever the source has changed and come to rest."""
