import pytest

from gcomp.support.files import write_atomically, write_staged


def test_an_atomic_write_replaces_the_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "table.json"
    write_atomically(path, b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new")
        assert reader.read() == b"old"
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_a_failed_staged_write_changes_no_file(tmp_path):
    (staging_directory := tmp_path / "staging").mkdir()
    (tmp_path / "first").write_bytes(b"old")
    with pytest.raises(FileNotFoundError):
        write_staged(tmp_path, {"first": b"new", "missing/second": b"new"}, staging_directory)
    assert (tmp_path / "first").read_bytes() == b"old"
