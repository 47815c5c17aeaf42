"""Tokens in the columns of a terminal."""

LABEL_WIDTH = 10
CELL_WIDTH = 12


def format_cell(token: str) -> str:
    """Pad or cut a token to the width of a cell, and make its spaces and control characters visible."""
    from rich.cells import cell_len, set_cell_size

    text = escape(token).replace(" ", "·")
    if cell_len(text) > CELL_WIDTH:
        return set_cell_size(text, CELL_WIDTH - 1) + "…"
    return set_cell_size(text, CELL_WIDTH)


def escape(text: str) -> str:
    """Write a text on one line, with its control characters as Python writes them."""
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]
