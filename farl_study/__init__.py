"""The `farl` command: audits, reports, comparisons and the looks inside a model."""
