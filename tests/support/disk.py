"""Faults of the disk."""

import resource
from contextlib import contextmanager


@contextmanager
def files_of_at_most(size):
    """The kernel refuses writes past this size, as on a full disk. Python ignores its signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def change_lines(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))
