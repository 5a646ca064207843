"""Skipping a file, or a definition, on its text must hide nothing, and must skip what it can."""

import os
import sys
import textwrap

import pytest

from tests.cli.project import ENVLINT

IMPORTS = """\
import contextlib
import functools
import operator
import os
import subprocess
from unittest import mock
from unittest.mock import patch

import pytest
"""
SUPPORT = """\
import os
from os import chdir, environ
from unittest import mock

ENV = os.environ
env_patcher = mock.patch.dict(os.environ, A="1")


class Base:
    env = os.environ
"""
CONFTEST = """\
import os

import pytest


@pytest.fixture
def env():
    return os.environ


@pytest.fixture
def mp():
    return pytest.MonkeyPatch()
"""

MAPPINGS = [
    ("", "os.environ"),
    ("", "os . environ"),
    ("", "os.\\\n    environ"),
    ("", "(os\n    .environ)"),
    ("", "(os).environ"),
    ("", "getattr(os, 'environ')"),
    ("", 'getattr(\n    os,\n    """environ""",\n)'),
    ("import os as system", "system.environ"),
    ("import sys, os as o", "o.environ"),
    ("o = os", "o.environ"),
    ("from os import environ", "environ"),
    ("from os import (\n    getcwd,\n    environ as e,\n)", "e"),
    ("from os import *", "environ"),
    ("e=os.environ", "e"),
    ("env=os.environ", "env"),
    ("e, f = os.environ, 1", "e"),
    ("held = dict(e=os.environ)", "held['e']"),
    ("def get():\n    return os.environ", "get()"),
    ("from support import ENV", "ENV"),
    ("from support import environ", "environ"),
    ("from support import *", "environ"),
    ("from support import *", "ENV"),
    ("import support", "support.ENV"),
    ("import support", "support.environ"),
    ("import support", "support.os.environ"),
    ("", "env"),
]
WRITES = [
    '@["A"] = "1"',
    '@ ["A"]="1"',
    '@[\n    "A"\n] = "1"',
    '@["A"] \\\n    = "1"',
    '@["A"]: str = "1"',
    '@["A"] += "1"',
    '@[["A"][0]] = "1"',
    '@["]"] = "1"',
    '(@["A"]) = "1"',
    '(\n    @["A"]\n) = "1"',
    'x = @["A"] = "1"',
    'x, @["A"] = 1, "1"',
    '(\n    x,\n    @["A"],\n    y,\n) = 1, "1", 2',
    '[x, (@["A"], y)] = 1, ("1", 2)',
    'assert x; @["A"] = "1"',
    'if "A" in x: @["A"] = "1"',
    'with patch.dict(x): @["A"] = "1"',
    'for k in ["1"]: @["A"] = k',
    'with open(x) as @["A"]:\n    pass',
    'del @["A"]',
    'del (\n    x,\n    @["A"],\n)',
    '@.pop("A")',
    'assert @.pop("A")',
    '(\n    @\n    .pop("A")\n)',
    'assert "1" in @.setdefault("A", "1")',
    'dict(@.pop("A"))',
    'subprocess.run(x, env=@.pop("A"))',
    'f"""{@.pop("A")}"""',
    '@.update(A="1")',
    "@.clear()",
    '@.__setitem__("A", "1")',
]
ESCAPING_WRITES = [
    'operator.setitem(@, "A", "1")',
    'functools.partial(@.update, A="1")()',
    'def put(to):\n    to["A"] = "1"\nput(@)',
    'def put(env):\n    e = env\n    e["A"] = "1"\nput(env=@)',
    'for e in [@]:\n    e["A"] = "1"',
    'patch.dict(@, A="1").start()',
    'patch.dict(\n    in_dict=@,\n    values={"A": "1"},\n).__enter__()',
    'p = mock.patch.dict(@, A="1")\np.start()',
    'with patch.dict(@, A="1").start() and x:\n    pass',
    'with contextlib.nullcontext(patch.dict(@, A="1").start()):\n    pass',
    'with x: patch.dict(@, A="1").start()',
    'with x: p = patch.dict(@, A="1")\np.start()',
    'pytest.MonkeyPatch().setitem(@, "A", "1")',
    'mp.setitem(@, "A", "1")',
]
OTHERS = [
    ("", 'os.environb[b"A"] = b"1"'),
    ("", 'os.environ |= {"A": "1"}'),
    ("", "os.environ = {}"),
    ("", "os.environ, x = {}, 1"),
    ("", 'setattr(os, "environ", {})'),
    ("", 'patch.dict("os.environ", A="1").start()'),
    ("", "patch.dict(\n    'support.os.environ',\n    A='1',\n).start()"),
    ('TARGET = "os.environ"', 'patch.dict(TARGET, A="1").start()'),
    ("", 'patch("os.environ", {}).start()'),
    ("", 'patch.object(os, "environ", {}).start()'),
    ("from support import env_patcher", "env_patcher.start()"),
    ("", 'from os import sep; os.environ["A"] = sep'),
    ("", 'os.putenv("A", "1")'),
    ("", 'os.unsetenv("A")'),
    ("", "os.chdir(x)"),
    ("", "os.fchdir(x)"),
    ("", "with os.chdir(x):\n    pass"),
    ("", 'getattr(os, "chdir")(x)'),
    ("", 'f"{os.chdir(x)}"'),
    ("cd = os.chdir", "cd(x)"),
    ("from os import chdir", "chdir(x)"),
    ("from os import chdir as cd", "cd(x)"),
    ("from support import chdir", "chdir(x)"),
    ("", "contextlib.chdir(x).__enter__()"),
    ("", "x.as_cwd().__enter__()"),
    ("from test.support.os_helper import change_cwd", "change_cwd(x).__enter__()"),
    ("import fixtures", 'fixtures.EnvironmentVariable("A", "1").setUp()'),
    ("", 'if x:\n    env = {}\nenv["A"] = "1"'),
    ("", 'if x:\n    env = env.copy()\nelse:\n    env["A"] = "1"'),
    ("", 'env = env or {}\nenv["A"] = "1"'),
    ("", 'mp.setenv("A", "1")'),
    ("", "mp.chdir(x)"),
    ("", 'pytest.MonkeyPatch().setenv("A", "1")'),
    ("", 'monkeypatch = pytest.MonkeyPatch()\nmonkeypatch.delenv("A")'),
    ("", 'monkeypatch = mp\nmonkeypatch.setenv("A", "1")'),
    ("from pytest import MonkeyPatch as M", 'M().setenv("A", "1")'),
    ("", 'with pytest.MonkeyPatch.context() as m:\n    pass\nm = mp\nm.setenv("A", "1")'),
    ("", 'monkeypatch, y = mp, 1\nmonkeypatch.setenv("A", "1")'),
    ("", 'for monkeypatch in [mp]:\n    monkeypatch.setenv("A", "1")'),
    ("", 'with contextlib.nullcontext(mp) as monkeypatch:\n    monkeypatch.setenv("A", "1")'),
    ("", 'match mp:\n    case monkeypatch :\n        monkeypatch.setenv("A", "1")'),
    ("", 'operator.setitem(\n    # with patch.dict(\n    os.environ, "A", "1")'),
    ("", 'with patch.dict(os.environ.pop("A")):\n    pass'),
    ("", '@patch.dict(os.environ.pop("A"))\ndef inner():\n    pass'),
    ("from support import Base", 'Base.env["A"] = "1"'),
]
LEAKS = [
    *((head, WRITES[0].replace("@", name)) for head, name in MAPPINGS),
    *(
        (head, write.replace("@", name))
        for head, name in [MAPPINGS[0], ("from os import environ", "environ"), ("", "env")]
        for write in WRITES[1:]
    ),
    *(("", write.replace("@", "os.environ")) for write in ESCAPING_WRITES),
    *OTHERS,
]
NON_LEAKING = [
    'x = os.environ["A"]',
    'call(\n    os.environ["A"],\n    key=os.environ["B"],\n)',
    'x = {"a": os.environ["A"], os.environ["B"]: 1}',
    'if os.environ["A"] == "1":\n    pass',
    'for part in os.environ["A"].split():\n    pass',
    "x = f\"{os.environ['A']}\"",
    'os.environ.get("A")',
    'assert "A" not in os.environ',
    'env = dict(os.environ, A="1")\nenv["B"] = "2"',
    'env = os.environ.copy()\nenv.update(B="2")',
    'def run(env):\n    env = dict(env)\n    if x:\n        env["A"] = "1"',
    "x = {**os.environ}",
    "subprocess.run(\n    x,\n    env=os.environ,\n)",
    'self.assertIn("A", os.environ)',
    'hasattr(os, "chdir")',
    '# os.environ["A"] = "1"',
    "script = \"import os; os.environ['A'] = '1'; os.chdir('..')\"",
    'request.environ["wsgi.input"] = x',
    'environ = {}\nenviron["wsgi.input"] = x',
    'monkeypatch.setenv("A", "1")',
    "monkeypatch.chdir(x)",
    "# monkeypatch = MonkeyPatch()\nmonkeypatch.chdir(x)",
    'monkeypatch.setattr(os, "environ", {})',
    'monkeypatch.setitem(os.environ, "A", "1")',
    'with monkeypatch.context() as m:\n    m.delenv("A")',
    'with pytest.MonkeyPatch.context() as m:\n    m.setenv("A", "1")',
    'mocker.patch.dict(os.environ, A="1")',
    'with patch.dict(os.environ, A="1"):\n    pass',
    'with open(x) as f, mock.patch.dict(\n    "os.environ", A="1"\n):\n    pass',
    'with (\n    patch("x.y") as y,\n    patch.dict(os.environ, A="1"),\n):\n    pass',
    '@mock.patch.dict(\n    os.environ,\n    A="1",\n)\ndef inner():\n    pass',
    'self.enterContext(patch.dict(os.environ, A="1"))',
    "with contextlib.chdir(x):\n    pass",
    "with x.as_cwd():\n    pass",
    'with EnvironmentVarGuard() as env:\n    env["A"] = "1"',
]


def build_module(head, body):
    parameters = "x, mp, env" if "env" not in head.split("=")[0] else "x, mp"
    return f"{IMPORTS}{head}\n\n\ndef test_it({parameters}):\n{textwrap.indent(body, '    ')}\n"


@pytest.mark.parametrize(("head", "body"), LEAKS)
def test_no_syntactic_form_of_a_leak_is_skipped(project, head, body):
    project.write("tests/support.py", SUPPORT)
    project.write("tests/conftest.py", CONFTEST)
    source = build_module(head, body)
    if " env" not in f" {body}".replace("{", " ").replace("(", " ").replace("=", " "):
        source = source.replace(", env):", "):")
    project.write("tests/test_it.py", source)
    codes = project.run_both_ways("tests/test_it.py").codes
    assert codes and "ENV901" not in codes


def test_a_setup_that_is_defined_under_a_condition_is_not_skipped(project):
    source = 'import os\nif x:\n  def setup_module(): os.environ["A"] = "1"\ndef test(): pass\n'
    assert [finding.line for finding in project.check(source)] == [3]


def test_code_that_cannot_leak_is_skipped_without_libcst(project):
    for index, body in enumerate(NON_LEAKING):
        test = f"def test_it(x, monkeypatch, mocker):\n{textwrap.indent(body, '    ')}\n"
        project.write(f"tests/test_{index}.py", f"{IMPORTS}\n\n{test}")
    assert project.run_both_ways().status == 0
    result = project.spawn(sys.executable, "-Ximporttime", *ENVLINT[1:], "--no-cache", "--jobs=1")
    assert f"in {len(NON_LEAKING)} files" in result.err and " libcst" not in result.err


@pytest.mark.parametrize(
    "source",
    [
        'call(\nos.environ["A"] = "1"\n',
        'Docs."""\nos.environ["A"] = "1"\n"""More docs."""\n',
        'os.environ["A"] = "1"'.encode("utf-16"),
        '# coding: cp932\nimport os\nx = "表"; os.chdir(x); y = "表"\n'.encode("cp932"),
    ],
)
def test_a_file_whose_strings_cannot_be_separated_from_its_code_is_read(project, source):
    project.write("test_it.py", source)
    assert project.run_both_ways().codes


@pytest.mark.parametrize(
    ("support", "test", "reported_file"),
    [
        ("E = os.environ", 'from support import E\ndef test():\n    E["A"] = "1"', "test_it.py"),
        ("go = os.chdir", 'import support\ndef test():\n    support.go("/")', "test_it.py"),
        (
            "def current():\n    table = os.environ\n    return table",
            'import support\ndef test():\n    got = support.current()\n    got["A"] = "1"',
            "test_it.py",
        ),
        (
            "@pytest.fixture\ndef table():\n    yield os.environ",
            'from support import *\ndef test(table):\n    table.update(A="1")',
            "test_it.py",
        ),
        *(
            (
                f'def put({name}):\n    {name}["A"] = "1"',
                "import os, support\ndef test():\n    support.put(os.environ)",
                "support.py",
            )
            for name in ("table", "env")
        ),
        (
            'def log_in(monkeypatch):\n    monkeypatch.setenv("A", "1")',
            "import pytest, support\ndef test():\n    mp = pytest.MonkeyPatch()\n"
            "    support.log_in(mp)",
            "support.py",
        ),
    ],
)
def test_the_state_is_followed_from_one_file_to_another(project, support, test, reported_file):
    sources = {"support.py": f"import os, pytest\n{support}\n", "test_it.py": test + "\n"}
    for name, source in sources.items():
        project.write(f"tests/{name}", source)
    [location] = project.run_both_ways(f"tests/{reported_file}").locations
    assert location.startswith(f"tests/{reported_file}:{sources[reported_file].count('\n')} ")


def test_alias_is_followed_through_a_cycle_of_reexports(project):
    project.write("app/core.py", "import os\nimport app.compat\nTABLE = os.environ\n")
    project.write("app/legacy.py", "from app.core import TABLE as VALUES\n")
    project.write("app/older.py", "from app.legacy import *\n")
    project.write("app/compat.py", "from app.older import VALUES\n")
    project.write(
        "tests/test_a.py", 'from app.compat import VALUES\ndef test(): VALUES["A"] = ""\n'
    )
    assert project.run_both_ways("tests/test_a.py").codes == ["ENV101"]


def test_only_imported_modules_are_read_for_aliases(project, monkeypatch):
    for name in ("state", "other"):
        project.write(f"app/{name}.py", "import os\nTABLE = os.environ\n")
    project.write("tests/test_a.py", 'from app.state import TABLE\ndef test(): TABLE["A"] = ""\n')
    opened_names, open_file = set(), os.open

    def record_open(path, *arguments, **options):
        opened_names.add(os.path.basename(path))
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(os, "open", record_open)
    assert project.run("--no-cache", "tests/test_a.py").codes == ["ENV101"]
    assert opened_names & {"state.py", "other.py"} == {"state.py"}


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef test(): os.\uff43hdir('/')\n".encode(),
        "# coding: shift_jis\nimport os\ndef test(): os.\uff43hdir('/')\n".encode("shift_jis"),
    ],
)
def test_write_whose_name_is_normalized_is_not_skipped(project, source):
    project.write("test_a.py", source)
    assert project.run("--no-cache").codes == ["ENV102"]
