"""`envlint-hunt --fix`: try every fix, and let runs of the suite decide which edits are kept."""
