"""The pytest plugin, which detects leaks at run time. No module of it imports LibCST."""
