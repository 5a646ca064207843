"""Compare the state that each scope inherits with the state that it inherited in the reference run.

A scope is a test, the import of a test file, or the setup or teardown of a higher-scoped fixture.
"""

import marshal
import re
import sys
from typing import Any, NamedTuple

from envlint._base.nodeids import strip_parameter_id
from envlint._library_specs.lookup import find_variable_readers
from envlint._library_specs.spec_types import ReadEffect
from envlint._sandbox import log
from envlint._sandbox.differences import (
    BLOCKS_ALWAYS,
    BLOCKS_IF_USED,
    BLOCKS_NEVER,
    DIRECTORY_KEY,
    TEMPORARY_MASK,
    Difference,
    Entries,
    compute_digest,
    compute_entries,
)
from envlint._sandbox.exemptions import PathExemptions
from envlint._sandbox.process import ProcessSandbox
from envlint._sandbox.system import IS_WINDOWS, read_bytes, real_os, resolve_path

SCOPES_FILE = "scopes"
CONFIGURATION = "the configuration"
"""The source of the values that a conftest, a plugin or a hook sets."""
# The kinds of value.
TEMPORARY_DIRECTORY, TEMPORARY_PATH = "temporary", "temporary-path"
PATH, ADDRESS, OTHER = "path", "address", "other"

# The test runner's own variables vary with its options and with the test.
_IGNORED_PREFIXES = ("PYTEST_", "COV_CORE_", "COVERAGE_", log.RUN_VARIABLE)
_ABSOLUTE_PATH = re.compile(r"[A-Za-z]:[\\/][^;\0]*" if IS_WINDOWS else r"(?<![\w.])/[^:;\0]*")
_PATH = re.compile(r"[/\\]|^~|^\.+$")
_ADDRESS = re.compile(
    r"://|^[\w.\[\]:-]+:\d+$|^localhost$|^\d+(\.\d+){3}$|^[\w-]+(\.[\w-]+)*\.[a-z]{2,}$"
)
_SEARCH_LIST_NAME = re.compile(r"(|PYTHON|LD_LIBRARY_|DYLD_\w+_|MAN|NODE_|CLASS|PKG_CONFIG_)PATH")
_FORMATTING_NAME = re.compile(
    r"TZ|LANG|LANGUAGE|LC_[A-Z]+|TERM|COLUMNS|LINES|(NO|FORCE)_COLOR|PYTHON(IOENCODING|UNBUFFERED)"
)


class InheritedValue(NamedTuple):
    """A description of a key's value that does not reveal the value."""

    digest: str | None
    """The digest of the value, with its temporary paths masked; None if the key is unset."""
    kind: str
    entries: Entries
    """Empty unless the key is a search list."""
    source: str = ""
    """The test, file or fixture that set the value."""
    is_from_test: bool = False


def is_path_value(value: str) -> bool:
    """Return whether a variable's `value` looks like a path, or like a URL that contains one."""
    return bool(_PATH.search(value)) and ("://" not in value or ":///" in value)


def is_formatting_variable(key: str) -> bool:
    """Return whether `key` only formats times and text, and so selects no file or account."""
    return bool(_FORMATTING_NAME.fullmatch(key))


def describe_value(key: str, value: str | None, exemptions: PathExemptions) -> InheritedValue:
    """Describe the `value` of `key`, so that any two temporary paths compare equal."""

    def mask_path(match: re.Match[str]) -> str:
        return TEMPORARY_MASK if exemptions.is_temporary(resolve_path(match[0])) else match[0]

    if value is None:
        # A working directory is unknown only when deleted, which makes it as safe as a new one.
        is_deleted = key == DIRECTORY_KEY
        digest = compute_digest(TEMPORARY_MASK if is_deleted else None)
        return InheritedValue(digest, TEMPORARY_DIRECTORY if is_deleted else OTHER, frozenset())
    masked = _ABSOLUTE_PATH.sub(mask_path, value)
    entries = compute_entries(value if _SEARCH_LIST_NAME.fullmatch(key) else "", exemptions)
    if masked == TEMPORARY_MASK:
        kind = TEMPORARY_DIRECTORY if real_os.path.isdir(value) else TEMPORARY_PATH
    elif _ADDRESS.search(value):
        kind = ADDRESS
    else:
        kind = PATH if is_path_value(value) else OTHER
    return InheritedValue(compute_digest(masked), kind, entries)


class InheritanceTracker:
    """Logs each scope's state in the reference run, and computes its differences in later runs.

    A state maps each key whose value is not the shell's to an `InheritedValue`.
    """

    def __init__(self, sandbox: ProcessSandbox) -> None:
        self._sandbox = sandbox
        self._run = sandbox.state
        self._run.owner_pid = real_os.getpid()
        scopes_path = real_os.path.join(self._run.run_directory, SCOPES_FILE)
        self._reference_states, self._failed_nodeids = marshal.loads(read_bytes(scopes_path))
        # A test with a random ID is matched by its function. Any other unknown scope gets the last
        # state, since the user's own order would have run it after the others.
        self._last_state: dict[str, Any] = next(reversed(self._reference_states.values()), {})
        for scope, state in list(self._reference_states.items()):
            self._reference_states[_strip_parameters(scope)] = state
        self._state: dict[str, InheritedValue] = {}
        self._reference_state: dict[str, InheritedValue] = {}
        """The state that the current scope inherited in the reference run."""
        self._account_home = _find_account_home()
        self._raw_state: object = None
        self._values = sandbox.initial_values
        self._known_values: dict[tuple[str, str | None], InheritedValue] = {}
        self._source, self._is_test = CONFIGURATION, False
        sandbox.find_replaced_keys = self._find_replaced_keys

    def enter_scope(self, scope: str, nodeid: str, source: str, *, is_test: bool) -> None:
        """Start `scope`, which runs for the test or file `nodeid`.

        Until the next call, changes are attributed to `source`. Unless `is_test`, the values from
        one source compare equal, since a fixture may choose a random port or name in each run.
        """
        run, tracker = self._run, self._sandbox.tracker
        self._sandbox.wrap_readline()
        self._update_state()
        self._source, self._is_test = source, is_test
        if run.is_reference:
            state = {key: tuple(value) for key, value in self._state.items()}
            run.log.append_record(log.INHERITED, (scope, state))
        else:
            self._reference_state = self._find_reference_state(scope)
            tracker.set_differences(self._compute_differences())
        if nodeid != run.nodeid:
            run.nodeid, run.has_failed_in_reference = nodeid, nodeid in self._failed_nodeids
            run.log.append_record(log.NODE + run.worker, nodeid)

    def record_failure(self, nodeid: str) -> None:
        self._run.add_record(log.FAILED, nodeid)

    def _update_state(self) -> None:
        """Attribute the changes since the previous call to the source of the scope that ends."""
        raw_state = self._sandbox.tracker.get_raw_state()
        if raw_state == self._raw_state:
            return
        previous_values, values = self._values, self._sandbox.tracker.get_values()
        self._raw_state, self._values = raw_state, values
        for key in {key for key, _ in previous_values.items() ^ values.items()}:
            value = values.get(key)
            if key.startswith(_IGNORED_PREFIXES) or is_formatting_variable(key):
                continue
            # Without HOME, programs use the account's home directory, which HOME normally names.
            effective_value = self._account_home if key == "HOME" and value is None else value
            if self._sandbox.initial_values.get(key) in (value, effective_value):
                self._state.pop(key, None)
                continue
            # A test that restores a value does not become its source.
            if not self._is_test or (key, value) not in self._known_values:
                self._run.synchronize()
                self._known_values[key, value] = describe_value(
                    key, value, self._run.exemptions
                )._replace(source=self._source, is_from_test=self._is_test)
            self._state[key] = self._known_values[key, value]

    def _find_reference_state(self, scope: str) -> dict[str, InheritedValue]:
        states = self._reference_states
        state = states.get(scope, states.get(_strip_parameters(scope), self._last_state))
        return {key: InheritedValue(*value) for key, value in state.items()}

    def _find_replaced_keys(self) -> frozenset[str]:
        """Return the keys that the scope has itself set to a value as safe as the reference run's.

        That is a temporary path, or a search list with every entry that earlier scopes had added.
        """
        keys, exemptions = set(), self._run.exemptions
        for key, reference in self._reference_state.items():
            inherited, value = self._values.get(key, ""), self._sandbox.tracker.get_value(key)
            if not value or value == inherited:
                continue
            if reference.entries:
                initial_entries = self._describe_initial_value(key).entries
                own_entries = compute_entries(value.replace(inherited, "", 1), exemptions)
                # Two temporary directories may hold different stubs.
                own_entries -= {compute_digest(TEMPORARY_MASK)}
                is_replaced = initial_entries < reference.entries <= initial_entries | own_entries
            else:
                is_derived = key in self._state and value.startswith(inherited + real_os.sep)
                kind = describe_value(key, value, exemptions).kind
                is_replaced = kind in (TEMPORARY_DIRECTORY, TEMPORARY_PATH) and not is_derived
            if is_replaced:
                keys.add(key)
        return frozenset(keys)

    def _compute_differences(self) -> dict[str, Difference]:
        reference_state, differences = self._reference_state, {}
        for key in reference_state.keys() | self._state.keys():
            current = self._state.get(key) or self._describe_initial_value(key)
            if key in reference_state:
                reference = reference_state[key]
            elif current.source == CONFIGURATION and current.kind == TEMPORARY_DIRECTORY:
                # A session-wide temporary directory in place of the shell's value only protects.
                continue
            else:
                reference = self._describe_initial_value(key)
            has_same_source = reference.source == current.source and not current.is_from_test
            if reference.digest != current.digest and not has_same_source:
                digest = compute_digest(self._values.get(key))
                blocks = self._classify_difference(key, reference, current)
                is_reference_leak = reference.is_from_test or not current.source
                source = reference.source if is_reference_leak else current.source
                lost_entries = _find_lost_entries(key, reference, current)
                differences[key] = digest, blocks, source, current.entries, lost_entries
        return differences

    def _describe_initial_value(self, key: str) -> InheritedValue:
        value = self._sandbox.initial_values.get(key)
        if (key, value) not in self._known_values:
            self._known_values[key, value] = describe_value(key, value, self._run.exemptions)
        return self._known_values[key, value]

    def _classify_difference(
        self, key: str, reference: InheritedValue, current: InheritedValue
    ) -> str:
        """Return when the difference of `key` forbids a child process that is not sandboxed.

        `BLOCKS_IF_USED` applies if the test has read the variable, or the child's command names it.
        A temporary `current` value never blocks, because it directs the child away from real files.
        A search list blocks only through its lost entries.
        """
        is_temporary = current.kind in (TEMPORARY_DIRECTORY, TEMPORARY_PATH)
        if is_temporary or _SEARCH_LIST_NAME.fullmatch(key):
            return BLOCKS_NEVER
        is_significant = (
            (reference.kind, current.kind) != (OTHER, OTHER)
            or key in self._sandbox.initial_values
            or any(
                reader.effect in (ReadEffect.HAS_SIDE_EFFECT, ReadEffect.RETURNS_PATH)
                for reader in find_variable_readers(key)
            )
        )
        return BLOCKS_ALWAYS if is_significant else BLOCKS_IF_USED


def _find_lost_entries(key: str, reference: InheritedValue, current: InheritedValue) -> Entries:
    """Return the entries that only `reference` has, and that may hold a stub of a real program."""
    if current.kind in (TEMPORARY_DIRECTORY, TEMPORARY_PATH):
        return frozenset()
    lost_entries = reference.entries - current.entries
    return lost_entries if key == "PATH" else lost_entries & {compute_digest(TEMPORARY_MASK)}


def _find_account_home() -> str | None:
    """Return the home directory in the password database, if the user has an entry there."""
    if sys.platform == "win32":
        return None
    import pwd

    try:
        return pwd.getpwuid(real_os.getuid()).pw_dir
    except KeyError:
        return None


def _strip_parameters(scope: str) -> str:
    """Return a key for all the parametrizations of the test or fixture `scope`."""
    return f"{strip_parameter_id(scope)}[*]"
