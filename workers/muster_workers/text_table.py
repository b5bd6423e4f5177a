from collections.abc import Sequence


def text_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "".join("  ".join(map(format, row, formats)).rstrip() + "\n" for row in rows)
