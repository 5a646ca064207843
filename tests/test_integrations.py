"""The recipes in docs/integrations.md, with the tools they are for."""

import sys

from tests.cli.project import LEAK, find_doc_code_block


def test_ruff_keeps_our_noqa_only_with_the_advised_setting(project):
    source = LEAK.replace('"test-key"', '"test-key"  # noqa: ENV101, F401')
    fix = [sys.executable, "-m", "ruff", "check", "--fix", "--no-cache", "--select=F,RUF"]
    for table, codes in (
        ("", ["ENV101"]),
        (find_doc_code_block("integrations.md", "toml", "external"), []),
    ):
        project.configure(table)
        project.write("test_a.py", source)
        project.spawn(*fix)
        assert "F401" not in project.read("test_a.py")
        assert project.run().codes == codes


def test_flake8_ignore_e_hides_env_codes_unless_selected_again(project):
    project.write("test_a.py")
    assert project.run_flake8("--extend-ignore=E").codes == []
    project.write(".flake8", find_doc_code_block("integrations.md", "ini", "extend-ignore"))
    assert project.run_flake8().codes == ["ENV101"]
