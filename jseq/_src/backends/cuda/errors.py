class Unavailable(Exception):
    """The GPU kernel cannot serve. The message completes "the kernel cannot run, since ..."."""
