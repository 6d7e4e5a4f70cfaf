"""Queries that sum the store up for health, metrics and the dashboard."""
