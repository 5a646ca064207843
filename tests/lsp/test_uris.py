import pytest

from envlint._lsp.uris import convert_uri_to_path


@pytest.mark.parametrize(
    ("uri", "on_posix", "on_windows"),
    [
        ("file:///c%3A/my%20app/t.py", "/c:/my app/t.py", r"C:\my app\t.py"),
        ("file:///C:/app/t.py", "/C:/app/t.py", r"C:\app\t.py"),
        ("file:/c:/app/t.py", "/c:/app/t.py", r"C:\app\t.py"),
        ("file://LOCALHOST/c:/app/t.py", "/c:/app/t.py", r"C:\app\t.py"),
        ("file:///a;b/%23/../%C3%AB.py", "/a;b/\u00eb.py", "\\a;b\\\u00eb.py"),
        ("file://wsl%24/Debian/t.py", None, r"\\wsl$\Debian\t.py"),
        ("file://n/share/t.py", None, r"\\n\share\t.py"),
        ("file:///a%00.py", None, None),
        ("untitled:Untitled-1.py", None, None),
        ("git:/app/t.py?HEAD", None, None),
    ],
)
def test_the_path_of_a_uri(uri, on_posix, on_windows):
    assert convert_uri_to_path(uri, on_windows=False) == on_posix
    assert convert_uri_to_path(uri, on_windows=True) == on_windows
