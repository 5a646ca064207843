"""Generators of test modules that scale along one dimension, for `speed.py shapes`."""

IMPORTS = "import os\nimport unittest\n\n"


def generate_teardown_loop(size):
    names = [f"KEY_{number}" for number in range(size)]
    tests = (
        f"\n    def test_{name.lower()}(self):\n"
        f'        os.environ["{name}"] = "1"\n'
        f'        self.assertEqual(os.environ["{name}"], "1")\n'
        for name in names
    )
    return (
        f"{IMPORTS}NAMES = {names}\n\n\nclass Tests(unittest.TestCase):\n"
        "    def tearDown(self):\n"
        "        for name in NAMES:\n"
        "            os.environ.pop(name, None)\n" + "".join(tests)
    )


def generate_class_hierarchy(size):
    classes = (
        f"\nclass Level{level}({f'Level{level - 1}' if level else 'unittest.TestCase'}):\n"
        "    def setUp(self):\n"
        "        super().setUp()\n"
        f'        os.environ["KEY_{level}"] = "1"\n\n'
        f"    def test_{level}(self):\n"
        f'        self.assertEqual(os.environ["KEY_{level}"], "1")\n\n'
        for level in range(size)
    )
    return IMPORTS + "".join(classes)


def generate_subtest_table(size):
    rows = [(f"host{row}", str(row), f"user{row}", f"level{row}") for row in range(size)]
    names = ("host", "port", "user", "level")
    writes = (f'                os.environ["{name.upper()}"] = {name}\n' for name in names)
    return (
        f"{IMPORTS}\nclass Tests(unittest.TestCase):\n    def test_table(self):\n"
        f"        for {', '.join(names)} in {rows}:\n"
        "            with self.subTest(host=host):\n"
        "                saved = dict(os.environ)\n"
        + "".join(writes)
        + '                self.assertEqual(os.getenv("HOST"), host)\n'
        '                self.assertEqual(os.getenv("PORT"), port)\n'
        "                os.environ.clear()\n"
        "                os.environ.update(saved)\n"
    )


def generate_inline_restores(size):
    def repeat_template(template):
        return "".join(template.format(number) for number in range(size))

    return (
        f"{IMPORTS}\ndef test_all():\n"
        + repeat_template('    old_{0} = os.environ.get("KEY_{0}")\n')
        + "    try:\n"
        + repeat_template('        os.environ["KEY_{0}"] = "1"\n')
        + "        assert work()\n    finally:\n"
        + repeat_template(
            "        if old_{0} is None:\n"
            '            os.environ.pop("KEY_{0}", None)\n'
            "        else:\n"
            '            os.environ["KEY_{0}"] = old_{0}\n'
        )
    )


def generate_inline_deletions(size):
    def repeat_template(template):
        return "".join(template.format(number) for number in range(size))

    return (
        f"{IMPORTS}\ndef test_all():\n"
        + repeat_template('    os.environ["KEY_{0}"] = "1"\n')
        + "    assert work()\n"
        + repeat_template('    del os.environ["KEY_{0}"]\n')
    )


def _generate_fixtures(decorator, requests):
    return "import os\n\nimport pytest\n" + "".join(
        f"\n\n{decorator}\ndef fixture_{number}({request}):\n"
        f'    os.environ["KEY_{number}"] = "1"\n'
        "    yield\n"
        f'    del os.environ["KEY_{number}"]\n'
        for number, request in enumerate(requests)
    )


def generate_autouse_fixtures(size):
    fixtures = _generate_fixtures("@pytest.fixture(autouse=True)", [""] * size)
    return f'{fixtures}\n\ndef test_all():\n    assert os.environ["KEY_0"]\n'


def generate_fixture_chain(size):
    *requests, last = ["", *(f"fixture_{number}" for number in range(size))]
    fixtures = _generate_fixtures("@pytest.fixture", requests)
    return f'{fixtures}\n\ndef test_all({last}):\n    assert os.environ["KEY_0"]\n'


SHAPES = {
    "variables that tearDown pops, with a test for each": (generate_teardown_loop, 10),
    "classes deep, each setUp calling super() and writing": (generate_class_hierarchy, 2),
    "rows in a table of subtests": (generate_subtest_table, 8),
    "variables that one test restores": (generate_inline_restores, 40),
    "variables that one test sets and removes": (generate_inline_deletions, 40),
}
"""Map a title to a module generator and the smaller of the two sizes to compare."""
FIXED_SHAPES = {
    "autouse fixtures that each set and delete a variable, fixed": (generate_autouse_fixtures, 2),
    "fixtures in a chain, fixed": (generate_fixture_chain, 3),
}
"""Like `SHAPES`, but measured with `--diff`."""
