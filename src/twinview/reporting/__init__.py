"""HTML pages, charts and image grids."""
