"""Find the state that a polluter leaves for its victim, and prove it by restoring that state.

`plugin`, `heap`, `slots` and `write_locator` run inside pytest; the rest runs in `envlint-hunt`.
"""
