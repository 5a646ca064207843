"""Specifications of library functions whose source envlint does not analyze."""
