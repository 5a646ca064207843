"""The `envlint` command."""
