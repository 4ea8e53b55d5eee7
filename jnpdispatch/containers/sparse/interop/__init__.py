"""Other libraries' sparse matrices, and their files."""
