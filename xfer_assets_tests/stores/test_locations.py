import pytest

from xfer_assets.errors import XferError
from xfer_assets.stores.objects import parse_location


@pytest.mark.parametrize(
    "url",
    ["text://x", "temporary://a", "base://a", "s3+http://a", "my-store://a", " s3://lake", "3s://a", "://a", "a\0b"],
)
def test_unsupported_url_is_rejected(url):
    with pytest.raises(XferError, match="Unsupported or malformed URL"):
        parse_location(url)


def test_unknown_home_directory_is_rejected():
    with pytest.raises(XferError, match="home directory in '~no-such-user/exports'"):
        parse_location("~no-such-user/exports")


@pytest.mark.parametrize("path", ["{day:%Y/%m}/a.csv", "in/10:30/a.csv", "a:b"])
def test_local_path_may_contain_a_colon(tmp_path, path):
    assert str(parse_location(path, tmp_path)) == f"{tmp_path}/{path}"
