"""The recipes' arithmetic. It stands apart so that a build which converts nothing never imports numpy."""
