"""Engines on the backends that lm-eval and `farl` start."""
