import pytest

from xfer_assets.codec.schema import Column, Schema
from xfer_assets.errors import XferError
from xfer_assets.formats.csv_layout import detect_layout
from xfer_assets.formats.delimited import Dialect


@pytest.mark.parametrize("columns", [(), (Column("name"),)])
def test_sample_of_only_blank_rows_is_rejected(columns):
    with pytest.raises(XferError, match="rows are blank"):
        detect_layout("sep=;\n" + "\n" * 5000 + "name\nAnn\n", Dialect(), Schema(columns))


def test_separator_line_with_the_quote_character_is_rejected():
    with pytest.raises(XferError, match="names the quote character"):
        detect_layout('sep="\nname\nAnn\n', Dialect(), Schema())
