type: xfer_assets.DatastoreImport
attributes:
  name: tracking
  start_date: "2026-12-01"
  source: s3://lake/backups/tracking
  destination: {database: reporting}
  poll_seconds: 10
---
type: xfer_assets.MongoReport
attributes:
  name: revenue
  start_date: "2026-12-01"
  source: tracking/entities
  database: reporting
  pipeline:
    - $match: {_kind: Purchase}
    - $group: {_id: $Country, purchases: {$sum: 1}, revenue: {$sum: $Revenue}}
    - $project: {_id: 0, country: $_id, purchases: $purchases, revenue: {$round: [$revenue, 2]}}
    - $sort: {revenue: -1}
  destination: s3://lake/reports
  mail: {sender: reports@example.com, to: [finance@example.com]}
