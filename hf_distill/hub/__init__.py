"""The model card, the lineage record and the upload."""
