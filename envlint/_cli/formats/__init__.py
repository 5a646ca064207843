"""One module per family of output formats, so that a run imports only its own."""
