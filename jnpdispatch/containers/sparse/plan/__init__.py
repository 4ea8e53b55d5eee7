"""From patterns to patterns and index maps. NumPy and SciPy only: nothing here sees a value."""
