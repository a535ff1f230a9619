"""The review page: its model, its writer, and one module that builds it for each command."""
