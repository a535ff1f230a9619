"""General utilities: file I/O, caching, logging, validation, and the CPU and device resources."""
