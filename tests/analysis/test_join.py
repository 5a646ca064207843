"""The join of abstract states is commutative: swapping the branches of an `if` changes nothing."""

import ast
import random
import re

SEEDS = range(120)
_STATEMENTS = (
    'os.environ["A"] = "{number}"',
    'os.environ["A"] = "{number}"',
    'os.environ.pop("A", "{number}")',
    'os.environ["A"] = saved or "{number}"',
    "library.run({number})",
    "library.run({number})",
    "assert library.READY_{number}",
    "assert library.READY_{number}",
    "flag = {number}",
)
_HEADER = 'import os\nimport library\ndef test_mode():\n    saved = os.environ.get("A")\n'


def generate_block(generator, depth):
    """Return random lines in which each `if` has an `else`, and each statement is unique."""
    lines = []
    for _ in range(generator.randint(1, 2) if depth else 5):
        number = generator.randrange(10**9)
        if depth < 2 and generator.random() < 0.4:
            lines += [f"if library.FLAG_{number % 4}:", *generate_block(generator, depth + 1)]
            lines += ["else:", *generate_block(generator, depth + 1)]
        else:
            lines.append(generator.choice(_STATEMENTS).format(number=number))
    return ["    " + line for line in lines]


def swap_branches(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            node.test = ast.UnaryOp(ast.Not(), node.test)
            node.body, node.orelse = node.orelse, node.body
    return ast.unparse(tree)


def collect_findings(project, source):
    """Return the code and message by reported statement, and the summary, which counts `needs`."""
    project.write("test_a.py", source)
    result = project.run("--no-cache", "test_a.py")
    lines = source.replace("'", '"').splitlines()
    rows = re.findall(r"^test_a\.py:(\d+):\d+: (ENV\d+) (.*)", result.out, re.M)
    return {
        lines[int(line) - 1].strip(): (code, re.sub(r"line \d+", "", message))
        for line, code, message in rows
    }, result.err


def test_swapping_branches_changes_no_finding(project):
    codes = set()
    for seed in SEEDS:
        source = _HEADER + "\n".join(generate_block(random.Random(seed), 0)) + "\n"
        findings, summary = collect_findings(project, source)
        swapped = collect_findings(project, swap_branches(source))
        assert swapped == (findings, summary), f"seed {seed}:\n{source}"
        codes.update(code for code, _ in findings.values())
    assert codes >= {"ENV101", "ENV201"}


def test_a_write_between_calls_on_one_branch_is_a_change(project):
    source = _HEADER + (
        '    os.environ["A"] = "1"\n'
        "    if library.FAST:\n"
        "        library.run()\n"
        "    else:\n"
        "        assert library.READY\n"
        '    os.environ["A"] = "2"\n'
        "    library.run()\n"
    )
    for variant in (source, swap_branches(source)):
        findings = project.check(variant)
        assert [(finding.code, finding.needs) for finding in findings] == [("ENV101", None)] * 2
