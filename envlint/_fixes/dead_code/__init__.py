"""Remove the code that a fix makes redundant."""
