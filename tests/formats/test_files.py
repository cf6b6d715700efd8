"""The plumbing that all of users' files and messages share."""

import pytest

from edgenet.errors import suggest
from edgenet.formats.files import replacing
from edgenet.formats.tables import csv_text


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("", ""),
        ("mesh", "mesh"),
        ("-1.5", "-1.5"),
        ("=1+1", "'=1+1"),
        ("@a", "'@a"),
        ("\t=1", "'\t=1"),
        (" -a", "' -a"),
    ],
)
def test_only_what_a_spreadsheet_would_take_for_a_formula_is_marked_as_text(cell, written):
    assert csv_text([[cell, 1]]) == f"{written},1\n"


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def fill_the_disk():
        with replacing(path) as draft:
            draft.write_text("half")
            raise OSError("full")

    (path := tmp_path / "stage0.onnx").write_text("old")
    with pytest.raises(OSError, match="full"):
        fill_the_disk()
    assert {one.name: one.read_text() for one in tmp_path.iterdir()} == {"stage0.onnx": "old"}


def test_a_refused_name_gets_the_nearest_one_or_the_choices_or_word_that_there_are_none():
    assert suggest("prch", ["porch", "road"]) == "Did you mean porch?"
    assert suggest("x", ["porch", "road"]) == "Choose from: porch, road."
    assert suggest("x", []) == "There are none to choose from."
