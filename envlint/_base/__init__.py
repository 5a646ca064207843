"""The lowest layer: rules, findings, source text, `noqa` comments and the baseline."""
