"""Building students."""
