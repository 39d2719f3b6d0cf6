import pytest

from xfer_assets.formats.delimited import Dialect
from xfer_assets.formats.field_trimming import trim_fields

PADDED_CSV_TEXT = ' a ,\t "b \n , ""c"" " \r\n"d\n e" , f"g \n h'


@pytest.mark.parametrize("chunk_length", [1, 2, 3, 7, 100])
def test_trimmed_text_is_independent_of_chunk_boundaries(chunk_length):
    chunks = (
        PADDED_CSV_TEXT[start_offset : start_offset + chunk_length]
        for start_offset in range(0, len(PADDED_CSV_TEXT), chunk_length)
    )
    assert "".join(trim_fields(chunks, Dialect(","), 1)) == 'a,"b \n , ""c"" "\r\n"d\n e",f"g\nh'
