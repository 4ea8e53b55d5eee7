"""Saving and loading containers. ``docs/files.md`` describes the format."""
