"""The rewrites that fix a leak. Each is a function from a `Rewrite` to a `CandidateFix`.

A guard is the code that a rewrite adds to restore the state. A snapshot is a guard of the whole
environment: `mock.patch.dict(os.environ)`. A rewrite that does not apply raises `UnfixableError`.
"""
