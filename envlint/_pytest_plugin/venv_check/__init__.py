"""Implement `--envlint-check-venv`: stop pytest if it runs in the wrong virtual environment."""
