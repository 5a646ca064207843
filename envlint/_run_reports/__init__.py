"""Findings and fixes from the JSON reports of the pytest plugin (`envlint --from REPORT`)."""
