"""The limit on a dataset's unreadable files."""

from collections.abc import Sequence

from fastk.errors import UserError, format_list

MAX_LISTED_FILE_COUNT = 200  # unreadable files in one message


def exceeds_failure_limit(failure_count: int, total_count: int) -> bool:
    """Returns whether `failure_count` is over both 3 and 2% of `total_count`."""
    return failure_count > max(3, 0.02 * total_count)


def create_unreadable_error(errors: Sequence[object], total_count: int) -> UserError:
    """Returns an error that lists `errors`, one for each unreadable file of `total_count`."""
    return UserError(
        f"{len(errors)} of {total_count} files cannot be read. Replace or remove them; "
        f"the work on the others is kept.{format_list(errors, MAX_LISTED_FILE_COUNT)}"
    )
