"""--report: the figures of a build, and the page that shows them."""
