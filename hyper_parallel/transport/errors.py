"""What can go wrong with a job of several processes."""


class LaunchError(RuntimeError):
    """The job cannot start as it is set up."""


class CollectiveError(RuntimeError):
    """Ranks that must work together do not: they called different collectives, hold different values, or left."""


class JobFailed(RuntimeError):
    """Ranks that this process started did not all succeed. `status` is what a shell would report."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
