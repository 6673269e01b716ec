"""Matplotlib figures. They draw the numbers that they are given, and measure nothing."""

from farl_study.figures.plane import Point, rpsr_against_tpsr
from farl_study.figures.style import render

__all__ = ["Point", "render", "rpsr_against_tpsr"]
