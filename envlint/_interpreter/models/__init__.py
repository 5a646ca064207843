"""Models of the environment and working directory, and of objects that save or restore them."""
