import pytest

from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.query import to_bson


@pytest.mark.parametrize("yaml_value", [{"$oid": None}, {"$binary": {"base64": "AA=="}}, {"$binary": 1234, "$type": 0}])
def test_invalid_extended_json_is_rejected(yaml_value):
    with pytest.raises(XferError, match="is not valid Extended JSON"):
        to_bson({"_id": {"$gt": yaml_value}}, "UTC")
