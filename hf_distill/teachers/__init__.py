"""Frozen teachers: a live model, the cache in front of it, and ensembles."""
