"""Seeds derived from names, so that no draw depends on order, batching or a global generator."""

import hashlib

# lm-eval's own default, so that a task and a `farl` command agree when neither is given a seed.
DEFAULT_SEED = 1234


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same for the same parts, on every machine and Python version."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
