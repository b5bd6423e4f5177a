"""Tables for a pull request, in GitHub's Markdown."""

import re
from collections.abc import Sequence


def literal(text: str) -> str:
    """Return a code span, in which no user's text can become a link, a mention, HTML or another cell."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    padding = " " * ("`" in line)
    return line and f"{fence}{padding}{line}{padding}{fence}"


def markdown_table(rows: Sequence[Sequence[str]], alignments: str = "") -> str:
    """Lay out a header and its rows. `alignments` is as for `text_table`."""
    rule = ["---:" if alignments[column : column + 1] == ">" else "---" for column in range(len(rows[0]))]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (rows[0], rule, *rows[1:]))
    return "\n".join(f"| {line} |" for line in lines)
