"""Look up library specifications by dotted name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from envlint._library_specs.readers import PATH_FUNCTION_SPECS, READER_SPECS
from envlint._library_specs.spec_types import (
    AccessKind,
    FixtureSpec,
    GuardSpec,
    LibrarySpec,
    PatcherModel,
    PatcherSpec,
    PrimitiveSpec,
    ReaderSpec,
    StatePart,
    WriterSpec,
)
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES, SPECS


def get_last_name(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


class SpecIndex[SpecT: LibrarySpec]:
    """An index of `specs` by dotted name, with support for `*.method` and `package.*`."""

    def __init__(self, specs: Iterable[SpecT]) -> None:
        self.specs: dict[str, SpecT] = {spec.name: spec for spec in specs}
        self.by_last_name: dict[str, SpecT] = {
            get_last_name(name): spec for name, spec in self.specs.items()
        }
        """The specs by the last part of their name, for code whose imports are not resolved yet."""
        self._has_package_wildcards = "*" in self.by_last_name
        self.find = lru_cache(maxsize=4096)(self._find_uncached)

    def _find_uncached(self, dotted_name: str) -> SpecT | None:
        """Return the spec for `dotted_name`, or None.

        An exact match wins over `*.method`, which wins over the longest matching `package.*`.
        """
        if not self._has_package_wildcards and get_last_name(dotted_name) not in self.by_last_name:
            return None
        parts = dotted_name.split(".")
        packages = (".".join([*parts[:end], "*"]) for end in range(len(parts) - 1, 0, -1))
        as_method = [f"*.{parts[-1]}"] if len(parts) > 1 else []
        names = (dotted_name, *as_method, *packages)
        return next((self.specs[name] for name in names if name in self.specs), None)

    def find_in_package(self, dotted_name: str) -> SpecT | None:
        """Return a spec with the same top-level package and last name as `dotted_name`, or None.

        This matches a name that is imported from another module of the package than the spec names.
        """
        prefix, suffix = dotted_name.partition(".")[0] + ".", "." + get_last_name(dotted_name)
        if suffix[1:] not in self.by_last_name:
            return None
        matching_names = (
            name for name in self.specs if name.startswith(prefix) and name.endswith(suffix)
        )
        return self.specs.get(next(matching_names, ""))


PRIMITIVES = SpecIndex(spec for spec in SPECS if isinstance(spec, PrimitiveSpec))
GUARDS = SpecIndex(spec for spec in SPECS if isinstance(spec, GuardSpec))
READERS = SpecIndex(READER_SPECS)
PATH_FUNCTIONS = SpecIndex(PATH_FUNCTION_SPECS)
PATCHERS = SpecIndex(spec for spec in SPECS if isinstance(spec, PatcherSpec))
FIXTURES = SpecIndex(spec for spec in SPECS if isinstance(spec, FixtureSpec))

OS_NAMES = frozenset(
    [*ENVIRON_ATTRIBUTES]
    + [
        get_last_name(name)
        for name, spec in PRIMITIVES.specs.items()
        if name.startswith("os.") and spec.action is not AccessKind.READ
    ]
)
"""The attributes of `os` through which code can change the environment or the working directory."""


def compute_stems(names: Iterable[str]) -> tuple[bytes, ...]:
    """Return a small set of substrings for a byte search that finds each of `names`.

    A name that contains a shorter one is dropped: "environ" also finds "environb". A name of one or
    two characters gets a leading dot, or it would match almost every file.
    """
    stems: list[str] = []
    for name in sorted(names, key=lambda name: (len(name), name)):
        if not any(stem in name for stem in stems):
            stems.append(name if len(name) > 2 else f".{name}")
    return tuple(stem.encode() for stem in stems)


class LibrarySpecs:
    """The built-in specifications plus `configured_specs`, which a project's settings add."""

    def __init__(self, configured_specs: list[LibrarySpec]) -> None:
        specs = [*SPECS, *configured_specs]
        self.overriding_specs = SpecIndex(
            [
                *(spec for spec in configured_specs if isinstance(spec, GuardSpec)),
                *(spec for spec in SPECS if spec.name.startswith("test.")),
            ]
        )
        """Specs that apply even if the project defines the name, as CPython does `test.support`."""
        self.guards = SpecIndex(spec for spec in specs if isinstance(spec, GuardSpec))
        self.writers = SpecIndex(spec for spec in specs if isinstance(spec, WriterSpec))
        primitives = PRIMITIVES.by_last_name
        self.write_names = frozenset(
            [*ENVIRON_ATTRIBUTES, *self.writers.by_last_name]
            + [name for name, spec in primitives.items() if spec.action is not AccessKind.READ]
        )
        """The last names of the functions and attributes that change state and never restore it."""
        self.guard_names = frozenset(
            [name for name, spec in self.guards.by_last_name.items() if not spec.is_also_a_value]
            + [*PATCHERS.by_last_name]
            + [name for name, spec in FIXTURES.specs.items() if spec.model is PatcherModel.PYTESTER]
        )
        """The last names of the guards that restore state without receiving `os.environ`."""
        self.state_names = self.write_names.union(self.guard_names, primitives)
        """`write_names` and `guard_names`, plus the last names of the functions that read."""
        self.write_stems = compute_stems(self.write_names)


@cache
def get_library_specs(guards: tuple[str, ...] = (), writers: tuple[str, ...] = ()) -> LibrarySpecs:
    """Return the specifications for these values of the `guards` and `writers` settings."""
    specs: list[LibrarySpec] = [GuardSpec(name, StatePart.BOTH) for name in guards]
    specs += [WriterSpec(name) for name in writers]
    return LibrarySpecs(specs)


@cache
def find_variable_readers(variable: str) -> list[ReaderSpec]:
    """Return the specs of the libraries that read the environment variable `variable`."""
    return [
        spec
        for spec in READERS.specs.values()
        if any(fnmatchcase(variable, pattern) for pattern in spec.variables)
    ]
