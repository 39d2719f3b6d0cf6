import zipfile

import pytest

from xfer_assets.errors import XferError
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.objects.text import iter_file_contents


@pytest.mark.parametrize("prefix", ["", "./", "/", "../export/"])
def test_zip_member_with_a_path_prefix_is_read_unless_hidden(tmp_path, prefix):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for member_name in ("directory/", "rows.csv", ".DS_Store", "_SUCCESS", "__MACOSX/rows.csv"):
            archive.writestr(prefix + member_name, member_name)
    (file_info,) = parse_location(str(tmp_path)).walk_files()
    assert ["".join(chunks) for _, chunks in iter_file_contents(file_info, "utf-8", 100)] == ["rows.csv"]


def test_zip_with_duplicate_member_names_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate name"):
        for content in ("first", "second"):
            archive.writestr("rows.csv", content)
    (file_info,) = parse_location(str(tmp_path)).walk_files()
    with pytest.raises(XferError, match=r"2 members named 'rows\.csv'"):
        list(iter_file_contents(file_info, "utf-8", 100))
