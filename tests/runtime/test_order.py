"""`--envlint-order`."""

from itertools import groupby

MODULE = """
def test_a(): pass
def test_b(): pass
class TestC:
    def test_d(self): pass
    def test_e(self): pass
def test_f(): pass
"""


def get_test_order(project, *arguments):
    result = project.run_with_report(*arguments)
    assert result.status == 0, result
    return [test["nodeid"] for test in result.report["workers"]["main"]]


def test_a_seed_replays_a_shuffle_that_keeps_modules_and_classes_together(project):
    project.configure("-p xdist -p randomly -n2")
    for name in "xyz":
        project.write(f"test_{name}.py", MODULE)
    default_order, first, again, other = (
        get_test_order(project, f"--envlint-order={name}")
        for name in ("usual", "shuffle:1", "shuffle:1", "shuffle:2")
    )
    assert default_order[:2] == ["test_x.py::test_a", "test_x.py::test_b"]
    assert (
        first == again
        and first not in (default_order, other)
        and sorted(first) == sorted(default_order)
    )
    for shuffled in (first, other):
        assert len(list(groupby(test.partition("::")[0] for test in shuffled))) == 3
        classes = [key for key, _ in groupby(test.rpartition("::")[0] for test in shuffled)]
        assert sum(key.endswith("TestC") for key in classes) == 3
    assert get_test_order(project, "--envlint-order=reverse") == default_order[::-1]


def test_twice_gives_each_run_a_fresh_start_in_one_process(project):
    project.write("doc.txt", ">>> 'x' in globals(), __name__\n(False, '__main__')\n>>> x = 1\n")
    project.write(
        "test_a.py",
        """
        ran = []
        @pytest.fixture
        def fresh(): return []
        def test_function(fresh, tmp_path):
            fresh.append(1)
            (tmp_path / "new").mkdir()
            assert fresh == [1]
        @pytest.mark.asyncio
        async def test_async(): ran.append("async")
        class TestPlain:
            def test_method(self):
                assert not vars(self)
                self.used = True
            @pytest.mark.asyncio
            async def test_async(self):
                assert not vars(self)
                self.used = True
        class Case(unittest.TestCase):
            def setUp(self): ran.append("setUp")
            def test_method(self): ran.append("unittest")
        def test_count():
            assert ran == ["async"] * 2 + ["setUp", "unittest"] * 2
        """,
    )
    tests = get_test_order(project, "--envlint-order=twice", "--doctest-glob=*.txt", "-pasyncio")
    assert len(tests) == 14 and tests[::2] == tests[1::2]


def test_twice_does_not_trip_a_health_check_of_hypothesis(project):
    project.write(
        "test_a.py",
        """
        from hypothesis import given, strategies
        class TestPlain:
            @given(strategies.booleans())
            def test_it(self, value): pass
        class Case(unittest.TestCase):
            @given(strategies.booleans())
            def test_it(self, value): pass
        """,
    )
    assert len(get_test_order(project, "--envlint-order=twice", "-phypothesispytest")) == 4
