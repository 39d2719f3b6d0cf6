type: xfer_assets.MongoExport
attributes:
  name: orders
  start_date: "2024-03-01"
  source: {database: version_1, collection: orders, date_field: created_at, updated_field: updated_at}
  destination: s3://lake/version_1/output
---
type: xfer_assets.DatastoreImport
attributes:
  name: tracking
  start_date: "2024-03-01"
  source: s3://lake/version_1/backups
  destination: {database: version_1}
---
type: xfer_assets.MongoReport
attributes:
  name: revenue
  start_date: "2024-03-01"
  source: tracking/entities
  database: version_1
  pipeline:
    - $group: {_id: $country, revenue: {$sum: $revenue}}
    - $sort: {revenue: -1}
  destination: s3://lake/version_1/output
  delimiter: ";"
  decimal_mark: ","
  mail: {sender: reports@example.com, to: [finance@example.com]}
---
type: xfer_assets.MongoLoad
attributes:
  name: members
  start_date: "2024-03-01"
  source: {path: "s3://lake/version_1/inbox/{day}.csv"}
  columns: [{name: name, type: string}, {name: visits, type: int}]
  destination: {database: version_1, collection: members}
  error_limit: {records: 1}
  rejects: s3://lake/version_1/output
---
type: xfer_assets.SimpleDbLoad
attributes:
  name: visits
  start_date: "2024-03-01"
  source: {path: "s3://lake/version_1/inbox/{day}.csv"}
  columns: [{name: name, type: string}, {name: visits, type: int}]
  item_name: name
  domain: version_1
  error_limit: {records: 1}
