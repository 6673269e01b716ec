"""The look inside an audited model: head probes, patching, trajectories and reasoning graphs.

`probe`, `patch`, `trajectory` and `graph` measure, and need torch. `results`, `tables` and
`sections` read and show what they saved, and do not.
"""
