"""The page at `/`: plain files in `static/`, which call the same routes as any client."""
