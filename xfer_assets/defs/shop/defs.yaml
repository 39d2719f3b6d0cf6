type: xfer_assets.MongoDatabaseExport
attributes:
  name: shop
  start_date: "2026-12-01"
  source: {database: webshop}
  destination: "{{ env.XFER_DEMO_LAKE or 's3://lake/exports' }}"
  outputs: [parquet]
  collections:
    purchases: {date_field: created_at}
    customers: {incremental: true, outputs: [parquet, changes]}
    sessions: null
requirements:
  env: [XFER_DEMO_LAKE]
