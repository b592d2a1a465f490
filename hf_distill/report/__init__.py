"""Comparing models on one test set."""
