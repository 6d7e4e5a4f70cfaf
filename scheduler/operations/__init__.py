"""Looking after a store: health, reports, failures, housekeeping, export and import."""
