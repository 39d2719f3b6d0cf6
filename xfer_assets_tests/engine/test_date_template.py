import pytest

from xfer_assets.engine.date_template import has_date_placeholder


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%F", "%Y/%-m/%-d", "%b %e", "%Y%j", "%D", "%s"])
def test_format_with_day_directive_is_a_date_placeholder(date_format):
    assert has_date_placeholder({"order_date": f"{{day:{date_format}}}"})


@pytest.mark.parametrize("date_format", ["%Y", "%Y/%m", "%Y-W%V", "%a", "%Y%%d"])
def test_format_without_day_directive_is_not_a_date_placeholder(date_format):
    assert not has_date_placeholder({"order_date": f"{{day:{date_format}}}"})
