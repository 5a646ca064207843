"""`--envlint-fail` accepts leaks that the baseline or a `# noqa` covers."""

import json

APP = "def put(name): os.environ[name] = '1'  # noqa\n"


def test_a_leak_under_noqa_is_neither_an_error_nor_undone(project):
    project.write("app.py", APP)
    project.write(
        "test_a.py",
        """
        import app
        os.environ["APP_IMPORT"] = "1"  # noqa: ENV301
        def test_direct():
            os.environ.update(
                APP_A="1",
            )  # noqa: ENV101
        def test_product(): app.put("APP_B")  # noqa: ENV401
        def test_other_code(): os.environ["APP_C"] = "1"  # noqa: ENV102, E501
        def test_new(): app.put("APP_D")
        def test_later():
            assert {name[4:] for name in os.environ if "APP_" in name} == {"IMPORT", "A", "B"}
        """,
    )
    result = project.run_with_report("--envlint-fail")
    assert {test for test, outcome in result.outcomes.items() if outcome != "passed"} == {
        "test_other_code",
        "test_new",
    }
    assert "envlint: 2 new leaks, 3 known" in result.output and "2 errors" in result.output
    assert project.run_with_report("--envlint-restore").outcomes["test_later"] == "failed"


def test_a_leak_in_the_baseline_passes_and_a_new_one_fails(project):
    project.configure(envlint='baseline = "known.json"')
    project.write("app.py", APP)
    tests = """
import app
def helper(name): os.environ[name] = "1"
def test_helper(): helper("APP_" + str(len([])))
class TestA:
    def test_two(self, tmp_path):
        os.environ.update(APP_A="1", APP_B="1")
        os.chdir(tmp_path)
def test_product(): app.put("APP_C")
"""
    project.write("test_a.py", tests)
    refused = project.run_pytest("--envlint-fail")
    assert refused.status == 4 and "the baseline does not exist" in refused.output

    assert project.run_shell_command("envlint --update-baseline").status == 0
    baseline = json.loads((project.root / "known.json").read_text())
    entry = {"scope": "test_product", "code": "ENV401", "variable": "APP_C", "count": 1}
    baseline["files"]["test_a.py"].append(entry)
    project.write("known.json", json.dumps(baseline))
    result = project.run_with_report("--envlint-fail")
    assert result.status == 0 and "no new leaks, 5 known" in result.output, result
    assert not any(leak["restored"] for leak in result.report["leaks"])

    tests = tests.replace('app.put("APP_C")', 'app.put("APP_C"); app.put("APP_D")')
    project.write("test_a.py", f"{tests}def test_new(): os.environ['APP_A'] = '2'\n")
    result = project.run_with_report("--envlint-fail")
    new = [leak["variable"] for leak in result.report["leaks"] if not leak["known_by"]]
    assert (result.status, new) == (1, ["APP_D", "APP_A"])
