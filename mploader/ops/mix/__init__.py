"""Mixtures of datasets."""
