type: xfer_assets.SearchReconcile
attributes:
  name: catalog
  start_date: "2024-03-01"
  table: products
  index: products
  destination: s3://lake/version_1/output
  repair: true
