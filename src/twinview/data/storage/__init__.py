"""Access to the bytes of a file, whether it is local, in an archive or at a URL."""
