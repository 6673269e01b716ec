"""Matplotlib figures. They draw the numbers that they are given, and measure nothing."""
