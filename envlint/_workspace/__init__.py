"""Check and fix a whole project: file discovery, the cache, workers and the project fixer."""
