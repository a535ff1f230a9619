"""The experiments of the two papers, which the `study` command runs on the user's images."""
