"""Metrics, summaries and tables."""
