"""Turn statement-level changes into text edits that preserve every other byte of a file."""
