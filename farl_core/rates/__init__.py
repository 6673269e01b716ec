"""From traces to numbers: metrics, their intervals, and the differences between models."""
