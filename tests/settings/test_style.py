import pytest

from envlint._settings.load import load_settings


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({"pyproject.toml": "[tool.black]\nline-length = 70"}, 70),
        ({"pyproject.toml": "[tool.black]\nline-length = 70\n[tool.ruff]\nline-length = 99"}, 99),
        ({"pyproject.toml": "[tool.ruff]\nline-length = 99", "ruff.toml": "line-length = 60"}, 60),
        ({"ruff.toml": "line-length = 60", ".ruff.toml": "line-length = 61"}, 61),
        ({"ruff.toml": "line-length = 60", "tests/ruff.toml": ""}, 88),
        ({"ruff.toml": "line-length = 60", "tests/ruff.toml": 'extend = "../ruff.toml"'}, 60),
        ({"ruff.toml": 'extend = "ruff.toml"'}, 88),
        ({"ruff.toml": "[[["}, 88),
        ({".flake8": "[flake8]\nmax-line-length = 70"}, 70),
        ({"setup.cfg": "[flake8]\nmax_line_length = 120"}, 120),
        ({"tox.ini": "[flake8]\nexclude = docs"}, 79),
        ({"tox.ini": "[testenv:lint]\ndeps = flake8"}, 79),
        ({"tox.ini": "[flake8]\nextend-ignore =\n  # too long\n  E501"}, 88),
        ({"pyproject.toml": "[tool.black]", ".flake8": "[flake8]\nmax-line-length = 120"}, 88),
        ({"ruff.toml": "", ".flake8": "[flake8]\nmax-line-length = 79"}, 79),
        ({".flake8": "[flake8]\nnot an option"}, 88),
    ],
)
def test_line_length(project, files, length):
    for name, text in files.items():
        project.write(name, text)
    assert load_settings("tests").style.line_length == length


def test_isort_options_add_up_through_extend(project):
    project.write("base.toml", '[lint.isort]\nforce-single-line = true\nknown-first-party = ["a"]')
    project.write(
        "ruff.toml", 'extend = "base.toml"\n[lint.isort]\nforce-sort-within-sections = true'
    )
    assert load_settings(".").style.isort_settings[1:] == (
        "lint.isort.force-single-line = true",
        "lint.isort.force-sort-within-sections = true",
        'lint.isort.known-first-party = ["a"]',
    )


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("pyproject.toml", "", (3, 8)),
        ("pyproject.toml", '[project]\nrequires-python = "<4, >= 3.11.2"', (3, 11)),
        ("pyproject.toml", '[project]\nrequires-python = ">=2.7,!=3.0.*"', (2, 7)),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "^3.12 || ~3.9"', (3, 9)),
        ("ruff.toml", 'target-version = "py310"', (3, 10)),
        ("setup.cfg", "[options]\npython_requires = >=3.7", (3, 7)),
        ("setup.py", "setup(python_requires='~=3.9', version='1.0')", (3, 8)),
        ("setup.py", "setup(python_requires='>=2.7, !=3.0.*')", (2, 7)),
        ("setup.py", "setup(classifiers=['Programming Language :: Python :: 2.7'])", (2, 7)),
        ("setup.py", "# 'Programming Language :: Python :: 2.7'", (3, 8)),
        ("setup.cfg", "[metadata]\nclassifiers = Programming Language :: Python :: 2", (2, 7)),
        (
            "pyproject.toml",
            '[project]\nrequires-python = ">=3.9"\n[tool.ruff]\ntarget-version = "py312"',
            (3, 9),
        ),
    ],
)
def test_oldest_python(project, name, text, version):
    project.write(name, text)
    assert load_settings(".").style.oldest_python == version
