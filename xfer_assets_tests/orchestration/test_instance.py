import dagster as dg

from xfer_assets.orchestration.instance import create_temporary_instance


def test_temporary_instance_stores_run_status_and_no_materializations(tmp_path):
    with create_temporary_instance(tmp_path) as instance:
        run_result = dg.materialize_to_memory([dg.asset(name="orders")(lambda: 1)], instance=instance)
        record = instance.get_run_record_by_id(run_result.run_id)
        assert record.dagster_run.is_success and record.start_time
        assert len(run_result.get_asset_materialization_events()) == 1
        assert instance.fetch_materializations(dg.AssetKey("orders"), limit=1).records == []
