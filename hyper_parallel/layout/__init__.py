"""Pure values: meshes, layouts, placements, and the indices that each rank holds."""
