- id: envlint
  name: envlint
  description: Find tests that leak environment variables or the working directory.
  entry: envlint --force-exclude
  language: python
  language_version: python3.15
  types: [python]
  # One process shares the cache and the parsed conftest.py files, and starts workers if they pay.
  require_serial: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]

- id: envlint-fix
  name: envlint (fix)
  description: Fix tests that leak environment variables or the working directory.
  entry: envlint --force-exclude --fix
  language: python
  language_version: python3.15
  types: [python]
  require_serial: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]

- id: envlint-prune-baseline
  name: envlint (prune the baseline)
  description: Remove the baseline's entries that no longer apply, and follow renamed tests.
  entry: envlint --prune-baseline
  language: python
  language_version: python3.15
  # pre-commit never names a deleted file, and its entries must go too.
  pass_filenames: false
  always_run: true
  # With `always_run`, any other stage would let `git checkout` or a push rewrite the baseline.
  stages: [pre-commit, manual]
