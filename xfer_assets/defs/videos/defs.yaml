type: xfer_assets.SimpleDbLoad
attributes:
  name: videos
  start_date: "2026-12-01"
  source: {path: "s3://lake/inbox/videos/{day}.txt", delimiter: " ", header: false}
  columns:
    - {name: votes, type: int}
    - {name: video_id, type: string}
    - {name: date, type: date, format: epoch_seconds}
    - {name: author, type: string}
  item_name: video_id
  domain: videos
