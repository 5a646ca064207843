"""Choose the tests to trace, and blame the writes that they leave behind."""
