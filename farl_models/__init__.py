"""All that touches weights: loading, the engines and poisoning."""
