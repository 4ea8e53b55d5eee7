"""Work on values, by index maps that a plan has made."""
