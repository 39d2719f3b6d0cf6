type: xfer_assets.MongoLoad
attributes:
  name: members
  start_date: "2026-12-01"
  source: {path: "s3://lake/inbox/members/{day}/*.csv"}
  columns:
    - {name: _id, type: objectid}
    - {name: name, type: string}
    - {name: address.zip, type: string, field: zip}
    - {name: visits, type: int}
    - {name: hobby, type: array, splitter: " "}
    - {name: joined, type: date, format: "yyyy-MM-dd HH:mm:ss"}
  destination: {database: crm, collection: members}
  write_mode: replace
  key: [_id]
  error_limit: {fraction: 0.01}
  rejects: s3://lake/rejects
