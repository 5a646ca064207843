"""The built-in library specifications.

The prefilter, the syntax facts and the interpreter's models all derive from `SPECS`. The code that
only reads a variable or takes a path is in `readers.py`.
"""

from envlint._library_specs.scopes import Scope
from envlint._library_specs.spec_types import (
    AccessKind,
    FixtureSpec,
    GuardSpec,
    LibrarySpec,
    PatcherModel,
    PatcherSpec,
    PrimitiveSpec,
    StatePart,
    WriterSpec,
)

ENVIRON_ATTRIBUTES = ("environ", "environb")
"""The attributes of `os` that hold the environment."""

_CPYTHON_SUPPORT = ("test.support", "test.support.os_helper")
_HIGHER_SCOPES = (Scope.CLASS, Scope.MODULE, Scope.SESSION)
TEMPORARY_DIRECTORIES = ("TempDirectory", "TempDir", "tempdir")
"""testfixtures' names for a temporary directory, which with `cwd=True` guards the directory.

They are not in `SPECS`, because many projects use these names for classes of their own.
"""

SPECS: tuple[LibrarySpec, ...] = (
    PrimitiveSpec("os.getenv", AccessKind.READ),
    PrimitiveSpec("os.getenvb", AccessKind.READ),
    PrimitiveSpec("os.reload_environ", AccessKind.READ),
    PrimitiveSpec("os.putenv", AccessKind.WRITE),
    PrimitiveSpec("os.unsetenv", AccessKind.DELETE),
    PrimitiveSpec("*.setenv", AccessKind.WRITE),
    PrimitiveSpec("*.delenv", AccessKind.DELETE),
    PrimitiveSpec("path.Path.getcwd", AccessKind.READ, StatePart.DIRECTORY),
    PrimitiveSpec("path.Path.cwd", AccessKind.READ, StatePart.DIRECTORY),
    PrimitiveSpec("os.getcwd", AccessKind.READ, StatePart.DIRECTORY),
    PrimitiveSpec("os.getcwdb", AccessKind.READ, StatePart.DIRECTORY),
    PrimitiveSpec("pathlib.Path.cwd", AccessKind.READ, StatePart.DIRECTORY),
    PrimitiveSpec("os.chdir", AccessKind.WRITE, StatePart.DIRECTORY),
    PrimitiveSpec("os.fchdir", AccessKind.WRITE, StatePart.DIRECTORY),
    PrimitiveSpec("path.Path.cd", AccessKind.WRITE, StatePart.DIRECTORY),
    # Guards
    GuardSpec("contextlib.chdir", StatePart.DIRECTORY, path_parameter="path"),
    GuardSpec("path.Path", StatePart.DIRECTORY, path_parameter="other", is_also_a_value=True),
    GuardSpec("*.as_cwd", StatePart.DIRECTORY),
    GuardSpec("*.isolated_filesystem", StatePart.DIRECTORY),
    GuardSpec("*.isolation", StatePart.VARIABLES, mapping_parameter=(1, "env")),
    *(
        GuardSpec(f"{module}.{name}", StatePart.DIRECTORY)
        for module in _CPYTHON_SUPPORT
        for name in ("change_cwd", "temp_cwd")
    ),
    GuardSpec("fixtures.EnvironmentVariable", StatePart.VARIABLES, key_parameter="varname"),
    GuardSpec("fixtures.EnvironmentVariableFixture", StatePart.VARIABLES, key_parameter="varname"),
    GuardSpec("fixtures.TempHomeDir", StatePart.VARIABLES, variables=("HOME",)),
    GuardSpec(
        "testpath.modified_env",
        StatePart.VARIABLES,
        mapping_parameter=(0, "changes"),
        is_snapshot=True,
        snapshot_parameter=(1, "snapshot"),
    ),
    GuardSpec(
        "testpath.temporary_env",
        StatePart.VARIABLES,
        mapping_parameter=(0, "newenv"),
        is_snapshot=True,
        clears=True,
    ),
    GuardSpec("testpath.tempdir.TemporaryWorkingDirectory", StatePart.DIRECTORY),
    GuardSpec("testfixtures.replace_in_environ", StatePart.VARIABLES, key_parameter="name"),
    GuardSpec(
        "moto.mock_aws",
        StatePart.VARIABLES,
        variables=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        variables_option=("config", "core", "mock_credentials"),
        is_decorator=True,
    ),
    # Writers: python-dotenv, django-dotenv, Flask, django-environ, envparse and environs
    WriterSpec("dotenv.load_dotenv", only_adds=True),
    WriterSpec("dotenv.main.DotEnv.set_as_environment_variables"),
    WriterSpec("dotenv.read_dotenv", only_adds=True),
    WriterSpec("flask.cli.load_dotenv", only_adds=True),
    WriterSpec("environ.Env.read_env", only_adds=True),
    WriterSpec("environ.FileAwareEnv.read_env", only_adds=True),
    WriterSpec("envparse.env.read_envfile", only_adds=True),
    WriterSpec("envparse.Env.read_envfile", only_adds=True),
    *(
        WriterSpec(f"environs.{owner}.read_env", only_adds=True, removed_in=("environs", 15))
        for owner in ("Env", "FileAwareEnv", "env")
    ),
    # Patchers
    PatcherSpec("testfixtures.Replacer", PatcherModel.REPLACER),
    PatcherSpec("testfixtures.Replace", PatcherModel.REPLACE),
    PatcherSpec("testpath.make_env_restorer", PatcherModel.RESTORER, StatePart.VARIABLES),
    PatcherSpec("pytest.MonkeyPatch", PatcherModel.MONKEYPATCH),
    PatcherSpec("pytest.MonkeyPatch.undo", PatcherModel.UNDO),
    PatcherSpec("unittest.mock.patch.stopall", PatcherModel.UNDO),
    *(
        PatcherSpec(
            f"{module}.EnvironmentVarGuard", PatcherModel.RECORDING_MAPPING, StatePart.VARIABLES
        )
        for module in _CPYTHON_SUPPORT
    ),
    PatcherSpec("fixtures.MonkeyPatch", PatcherModel.ATTRIBUTE),
    PatcherSpec("fixtures.MockPatch", PatcherModel.ATTRIBUTE),
    PatcherSpec("fixtures.MockPatchObject", PatcherModel.ATTRIBUTE_OF_OBJECT),
    *(
        PatcherSpec(
            f"pyfakefs.fake_filesystem_unittest.{name}",
            PatcherModel.FAKE_FILESYSTEM,
            StatePart.DIRECTORY,
        )
        for name in ("Patcher", "patchfs", "TestCase.setUpPyfakefs", "TestCase.setUpClassPyfakefs")
    ),
    # Fixtures
    FixtureSpec("monkeypatch", PatcherModel.MONKEYPATCH),
    FixtureSpec("pytester", PatcherModel.PYTESTER),
    FixtureSpec("testdir", PatcherModel.PYTESTER),
    FixtureSpec("mocker", PatcherModel.MOCKER),
    *(
        FixtureSpec(f"{scope}_mocker", PatcherModel.MOCKER, scope)
        for scope in (*_HIGHER_SCOPES, Scope.PACKAGE)
    ),
    FixtureSpec("fs", PatcherModel.FAKE_FILESYSTEM),
    *(FixtureSpec(f"fs_{scope}", PatcherModel.FAKE_FILESYSTEM, scope) for scope in _HIGHER_SCOPES),
)
