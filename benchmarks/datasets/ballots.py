"""Read a CSV of images and their annotators' votes."""

from collections import Counter
from pathlib import Path

from labelnoise_toolkit.tables import Table, read_table, tidy_labels

_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks"}


def read_ballots(path: Path) -> dict[str, tuple[str | None, ...]]:
    """Each annotator's vote, or None, for each image's path."""
    table = read_table(path, least_columns=3)
    images = _image_column(path, table)
    # pandas writes its own index under a blank heading.
    skipped = _REMARKS | {"", "unnamed:_0"}
    voters = [i for i, name in enumerate(table.headings) if i != images and name not in skipped]
    try:
        names = tidy_labels(row[i] for row in table.rows for i in voters)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    columns = [[names[row[i]] for row in table.rows] for i in voters]
    _check_voters(path, [table.headings[i] for i in voters], columns)
    ballots: dict[str, tuple[str | None, ...]] = {}
    for row, line, votes in zip(table.rows, table.lines, zip(*columns)):
        key = _image(row[images])
        if key in ballots or not key or not any(votes):
            fault = "repeats an image" if key in ballots else "has no vote" if key else "has no image"
            raise ValueError(f"Line {line} of {path} {fault}: {row}. Give each image one row, with a vote or more.")
        ballots[key] = tuple(vote or None for vote in votes)
    return ballots


def _image(cell: str) -> str:
    return cell.replace("\\", "/")


def _image_column(path: Path, table: Table) -> int:
    def is_image(cell: str) -> bool:
        return len(cell) < 255 and (path.parent / _image(cell)).is_file()

    if not table.rows:
        raise ValueError(f"{path} has no rows. Give each image one: its path, and a vote from each annotator.")
    column = max(range(len(table.headings)), key=lambda i: sum(is_image(row[i]) for row in table.rows[:20]))
    if (suffix := Path(table.rows[0][column]).suffix.casefold()) and table.headings[column].endswith(suffix):
        raise ValueError(f"{path} starts with an image's row. Put a header above it, such as image,first,second.")
    return column


def _check_voters(path: Path, headings: list[str], columns: list[list[str | None]]) -> None:
    """Annotators share their classes, so a column whose entries are mostly its own holds something else."""
    if len(columns) < 2:
        raise ValueError(f"{path} has votes under {headings} alone. It needs a column each for two annotators or more.")
    users = Counter(name for column in columns for name in set(column))
    for heading, column in zip(headings, columns):
        votes = [name for name in column if name]
        if len(own := [name for name in votes if users[name] == 1]) > len(votes) / 2:
            raise ValueError(
                f"The column {heading!r} of {path} holds {own[0]!r} and the like, which no other annotator uses. "
                "Remove it, or call it 'notes'."
            )
