"""Format the results of commands as lines of text. The last line suggests the next command."""
