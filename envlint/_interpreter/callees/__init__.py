"""Models of calls to code outside the project: builtins, libraries and their methods."""
