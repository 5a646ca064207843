"""Check against the real packages that a variable which is declared to a library is a read."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

import envlint

DECLARATIONS = {
    "typer-annotated": (
        "APP_URL",
        """
        from typing import Annotated
        import typer
        cli = typer.Typer()
        @cli.command()
        def main(url: Annotated[str, typer.Option(envvar="APP_URL")] = ""):
            return url
        def get_value():
            return cli([], standalone_mode=False)
        """,
    ),
    "typer-default": (
        "APP_URL",
        """
        import typer
        cli = typer.Typer()
        @cli.command()
        def main(url: str = typer.Option("", envvar=["OTHER_URL", "APP_URL"])):
            return url
        def get_value():
            return cli([], standalone_mode=False)
        """,
    ),
    "click-prefix": (
        "APP_URL",
        """
        import click
        @click.command(context_settings={"auto_envvar_prefix": "APP"})
        @click.option("--url")
        def main(url):
            return url
        def get_value():
            return main([], standalone_mode=False)
        """,
    ),
    "pydantic-inherited": (
        "APP_URL",
        """
        from pydantic_settings import BaseSettings, SettingsConfigDict
        class Base(BaseSettings):
            model_config = SettingsConfigDict(env_prefix="app_")
        class Settings(Base):
            url: str = ""
        def get_value():
            return Settings().url
        """,
    ),
    "pydantic-nested": (
        "DB__URL",
        """
        from pydantic import BaseModel
        from pydantic_settings import BaseSettings
        class Database(BaseModel):
            url: str = ""
        class Settings(BaseSettings, env_nested_delimiter="__"):
            db: Database = Database()
        def get_value():
            return Settings().db.url
        """,
    ),
    "flask-default-prefix": (
        "FLASK_URL",
        """
        import flask
        def get_value():
            app = flask.Flask("app")
            app.config.from_prefixed_env()
            return app.config.get("URL")
        """,
    ),
    **{
        f"django-environ-{method}": (
            variable,
            f"""
            import environ
            def get_value():
                return environ.Env().{method}(default="{scheme}://default/name")
            """,
            f"{scheme}://leaked/name",
        )
        for method, variable, scheme in [
            ("db", "DATABASE_URL", "postgres"),
            ("cache_url", "CACHE_URL", "redis"),
            ("email", "EMAIL_URL", "smtp"),
            ("search_url", "SEARCH_URL", "elasticsearch"),
            ("channels", "CHANNELS_URL", "redis"),
        ]
    },
}
"""The variable, a module whose `get_value()` depends on it, and optionally a valid value."""


@pytest.mark.parametrize("name", DECLARATIONS)
def test_the_library_reads_the_variable_and_its_fix_is_withheld(name, project):
    variable, module, value = (*DECLARATIONS[name], "leaked")[:3]
    project.write("app.py", dedent(module))
    script = "import app; print(app.get_value())"
    environment = {"PATH": os.environ["PATH"], "HOME": str(project.root), variable: value}
    command = [sys.executable, "-c", script]
    assert "leaked" in subprocess.check_output(command, env=environment, text=True)

    project.write("test_b.py", "import app\n\n\ndef test_b():\n    assert app.get_value()\n")
    for key, expected_count in ((variable, 0), ("UNRELATED", 1)):
        source = f'import os\n\n\ndef test_a():\n    os.environ["{key}"] = "{value}"\n'
        result = envlint.fix_source(source, project.write("test_a.py", source))
        assert result.fixed == expected_count, key
