"""The sandbox of `envlint-hunt`: later runs may do only what the user's ordinary run did.

Suppose that test_a leaks HOME=/tmp/x, and test_b deletes ~/.app.

    reference run   test_b inherits the temporary HOME, and deletes /tmp/x/.app. That path is
                    exempt, so the run records no right to delete anything.
    reverse order   test_b inherits the real HOME, which therefore *differs*. It calls
                    rmtree("/home/user/.app"). No right covers that, so the audit hook logs a
                    refusal and raises PermissionError before anything is deleted.

`session` is the interface for `envlint-hunt`, and `inheritance` the one for the pytest plugin. The
other modules run in every Python process of a run, from `startup` on. They import only modules
that the interpreter has already loaded, so that a child process behaves as it does without them.
"""
