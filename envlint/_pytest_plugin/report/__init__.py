"""The plugin's results as records, terminal messages and files."""
