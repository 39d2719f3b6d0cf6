from xfer_assets.cli import main

main()
