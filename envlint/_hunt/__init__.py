"""`envlint-hunt`: find order-dependent tests and their causes, or fix the leaks of a suite."""
