"""The method: its options, its conditions, and the interface to whatever runs a model."""
