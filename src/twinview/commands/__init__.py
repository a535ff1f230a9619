"""The public functions, one module per command. Each checks its arguments, calls the library and returns a result."""
