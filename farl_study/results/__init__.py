"""Reading what the measuring commands saved. Nothing here needs a model."""
