"""Whole jobs. These modules order the steps and compute nothing."""
