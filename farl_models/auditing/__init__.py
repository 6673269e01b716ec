"""Running every condition on a model, and saving what it did."""
