"""The test bed of benchmarks/forgetting.py: tiny models that hack their reward from memory."""
