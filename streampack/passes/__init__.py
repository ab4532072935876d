"""Model to Model steps. They describe changes and move no weights."""
