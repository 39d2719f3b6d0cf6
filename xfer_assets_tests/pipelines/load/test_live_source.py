"""Loading from a collection with concurrent writes."""

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.reader import CollectionReader


def test_row_count_is_not_validated_after_snapshot_expires(db, run_load, monkeypatch):
    db.people.insert_many({"_id": index} for index in range(3))
    create_read_plan = CollectionReader.create_read_plan

    def create_plan_and_expire_snapshot(*arguments):
        read_plan = create_read_plan(*arguments)
        db.people.insert_one({"_id": 3})
        snapshot_too_old = {"failCommands": ["aggregate"], "errorCode": 239, "namespace": f"{db.name}.people"}
        db.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=snapshot_too_old)
        return read_plan

    monkeypatch.setattr(CollectionReader, "create_read_plan", create_plan_and_expire_snapshot)
    source = {"database": db.name, "collection": "people"}
    assert run_load(source=source, arguments=("--day", DailyPartition.get_today())) == [
        {"_id": index} for index in range(4)
    ]
