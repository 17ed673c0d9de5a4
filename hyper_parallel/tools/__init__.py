"""Tools that run on a laptop: verify an op, picture a layout, dry-run a model."""
