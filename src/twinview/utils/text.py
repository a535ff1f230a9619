"""Text formatting for messages."""


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 class" or "1,200 images".

    Args:
        count: The number of items.
        noun: The singular form. Its plural must end in "s" or, after a final "s", in "es".

    Returns:
        The count with thousands separators, followed by the noun.
    """
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret. File names and class names may contain them.

    Args:
        text: The text to print.

    Returns:
        The text with a backslash escape in place of each unprintable character other than a newline.
    """
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )
