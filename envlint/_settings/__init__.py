"""`[tool.envlint]`, and what envlint needs from the settings of pytest and ruff."""
