type: xfer_assets.SearchReconcile
attributes:
  name: catalog
  start_date: "2026-12-01"
  table: products
  index: products
  id: "{sku}#{date}"
  destination: s3://lake/reconcile
  repair: true
  delete_orphans: true
