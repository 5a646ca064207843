"""Model a project: its files, test code and imports, and what each definition may access."""
