"""One module for each kind of recipe. They describe results; `kernels` computes them."""
