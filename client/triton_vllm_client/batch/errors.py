"""What stops a job, and what stops only one row."""


class JobError(Exception):
    """The job cannot start or go on. The message is for the user, and names the remedy."""


class RowError(Exception):
    """One row is bad. It fails alone, with this message."""
