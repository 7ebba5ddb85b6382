"""Posteriors and fits."""
