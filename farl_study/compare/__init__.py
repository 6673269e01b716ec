"""Comparing audits, and drawing a training's curves."""
