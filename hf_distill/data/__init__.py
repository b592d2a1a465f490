"""Reading, labelling, splitting and ordering data."""
