"""Named files, wherever they are kept."""
