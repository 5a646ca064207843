import pytest

from envlint._syntax.facts import get_callee_name
from envlint._syntax.modules import Module


def parse_first_node(source):
    return Module("a.py", source).outline_nodes[0]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('os.environ["A"]', "READ A"),
        ('os.environ["A"] += "1"', "READ A, WRITE A"),
        ('del environ["A"]', "DELETE A"),
        ('"A" not in os.environ', "READ A"),
        ('os.environ.pop("A", None)', "READ A, DELETE A"),
        ('os.getenv(key="A")', "READ A"),
        ("os.environ.update(a)", "WRITE None"),
        ("os.environ = a", "WRITE None"),
        (
            "dict(os.environ), {**os.environ}, f(**os.environ)",
            "BULK_READ None, BULK_READ None, BULK_READ None",
        ),
        ("f(os.environ)", "ESCAPE None"),
        ("f(os.chdir, a)", "ESCAPE None"),
        ('patch.dict("os.environ")', "ESCAPE None"),
        ('getattr(os, "environ")', "ESCAPE None"),
        ('print("environ")  # os.chdir(a)', ""),
        ('"os.environ"', ""),
    ],
)
def test_accesses(code, expected):
    descriptions = [
        f"{access.action.name} {access.variable}" for access in parse_first_node(code).accesses
    ]
    assert ", ".join(descriptions) == expected


@pytest.mark.parametrize(
    "source",
    [
        'def f[T](a: T):\n    os.getenv("A")',
        'def f(a):\n    print(f"{os.getenv("A")!r:>3} b" "c")',
        'def f(a):\n    print(t"{os.getenv("A")}")',
        'def f(a):\n    type B = int\n    os.getenv("A")',
        'def f(a):\n    try: pass\n    except* E: os.getenv("A")',
        'def f(a):\n    try: pass\n    except E, F: os.getenv("A")',
        'def f(a):\n    lazy from b import c\n    os.getenv("A")',
    ],
)
def test_syntax_newer_than_the_running_python_has_facts(source):
    outline_node = parse_first_node(source)
    assert outline_node.facts.parameters == ["a"]
    assert [access.variable for access in outline_node.accesses] == ["A"]


def test_broken_code_is_opaque():
    assert parse_first_node("def f(): $").facts.is_opaque


def test_a_method_has_facts_of_its_own():
    source = 'class A(b.C):\n\n  @fixture(name="x")\n  def f(self):\n    "Doc."\n    g("y")\n'
    cls = parse_first_node(source)
    facts = cls.members[0].facts
    assert (cls.facts.bases, cls.facts.calls) == (["b.C"], [])
    assert [get_callee_name(decorator) for decorator in facts.decorators] == ["fixture"]
    assert facts.strings == {"x", "y"}
    assert [facts.get_line_number(call) for call in facts.find_calls("g")] == [6]
