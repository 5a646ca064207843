"""Select a rewrite for each leaking function, verify the result, and check its safety."""
