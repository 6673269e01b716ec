"""The record of an experiment: traces, their log, and the other files that users keep."""
