type: xfer_assets.MongoExport
attributes:
  name: orders
  start_date: "2026-12-01"
  source: {database: shop, collection: orders, date_field: created_at}
  destination: s3://lake/exports
