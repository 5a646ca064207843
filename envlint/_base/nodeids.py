"""Split pytest's node IDs, such as `tests/test_api.py::TestKey::test_read[json]`."""


def get_nodeid_path(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def strip_parameter_id(nodeid: str) -> str:
    """Return `nodeid` without `[...]`, which may be random and is not part of any definition."""
    path, separator, names = nodeid.partition("::")
    return path + separator + names.partition("[")[0]
