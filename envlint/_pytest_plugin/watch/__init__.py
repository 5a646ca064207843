"""Intercept accesses to the environment and the working directory, and attribute leaks."""
