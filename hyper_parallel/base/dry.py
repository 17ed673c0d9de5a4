"""What a dry run asks of a framework that can run on shapes alone."""

from hyper_parallel.base.callsite import user_line


class DataDependentError(RuntimeError):
    """A dry run needs values, which it does not have, or a compiled step cannot follow a branch on one."""


def needs_values(op: str) -> DataDependentError:
    return DataDependentError(
        f"The result of {op} at {user_line()} depends on the data, and a dry run has only shapes. Leave it out of "
        "the step, or use a stand-in of a fixed size, such as `where` for a selection by mask."
    )


def keeps_values(size: int, kind: str) -> bool:
    """Whether a tensor of so many elements, of this NumPy kind, is really computed if it follows from constants alone.

    Models branch on positions, masks and step counters.
    """
    return size <= {"c": 0, "f": 2**10}.get(kind, 2**23)
