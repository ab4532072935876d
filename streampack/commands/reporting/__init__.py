"""--report: the statistics of a build, and the page that shows them."""
