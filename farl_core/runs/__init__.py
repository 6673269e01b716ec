"""The folder that an audit writes, and that every report reads."""
