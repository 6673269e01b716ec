"""Measurements inside an audited model: head probes, patching, trajectories, reasoning graphs."""
