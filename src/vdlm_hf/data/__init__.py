"""Rows in, batches out: reading, splitting, caching and collating."""
