"""Syntax of one file: its outline, each statement's `ast` facts, and its lowering by LibCST."""
