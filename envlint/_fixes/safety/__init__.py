"""Decide whether a fix is safe: no other test may depend on the leak that it removes.

Given

    def test_a():
        os.environ["MODE"] = "fast"     # the leak

    def get_mode():
        return os.getenv("MODE", "slow")

    def test_b():
        assert get_mode() == "slow"

    def test_c():
        assert get_mode() == "fast"

1. `variable_reads` finds the read in `get_mode`. `computed_reads` and `directory_reads` find reads
   that do not name a variable. `saves` drops a read that only serves a restore.
2. `reaching_tests` follows its callers back to `test_b` and `test_c`. It drops a helper at the
   lines where `overwrites` finds that it has replaced the value.
3. `dependent_tests` clears a test that runs before the leak, or of which `overwrites` finds the
   same; here, neither.
4. `order_dependence` compares each with and without the leak. `test_b` is a victim, which the fix
   repairs. `test_c` fails without the leak, so `leak_removal` returns a reason that names it.

`saves`, `overwrites` and `order_dependence` execute code through `leak_injection`.

That holds for every rewrite. `safety_analysis` then checks the chosen one: `lifecycle_comparison`
for the reads in the fixed test's own fixtures and teardowns, `snapshot_effects` for what else a
snapshot restores, and `hazards` for what the interpreter cannot see.
"""
