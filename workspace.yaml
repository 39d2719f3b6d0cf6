load_from:
  - python_module:
      module_name: xfer_assets.definitions
      location_name: xfer_assets
