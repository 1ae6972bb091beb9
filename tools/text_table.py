"""Format rows of text as aligned columns, for a terminal."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], left_columns: int = 0) -> str:
    """Align the first `left_columns` columns left and the others right. With no rows, return ""."""
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for row in (header, *rows):
        cells = (
            x.ljust(widths[at]) if at < left_columns else x.rjust(widths[at]) for at, x in enumerate(row)
        )
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
