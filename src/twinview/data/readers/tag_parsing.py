"""Conversion of label cells to sets of tags."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from twinview.data.class_names import (
    MISSING_VALUE_PATTERN,
    NO_TAGS_PATTERN,
    UNLABELED_MARKER_PATTERN,
    find_multi_label_names,
)
from twinview.data.label_format import NO_TAGS, TAG_SEPARATOR, LabelCell, format_tags
from twinview.data.readers.label_parsing import match_class_spellings, parse_collection, unify_spellings
from twinview.errors import TwinviewError

# These separate tags in any cell. Commas and spaces also occur within names, so they depend on the other cells.
TAG_SEPARATOR_PATTERN = re.compile(r"[;|\n]")
# A few rows with two tags among many with one may be an annotator's doubt between two classes. The labels are
# inferred to be tags only if at least this fraction of the rows does not have exactly one.
MIN_TAG_EVIDENCE_FRACTION = 0.05


def parse_tags(
    source_name: str, cells: Sequence[LabelCell], known_tags: Collection[str], *, splits_words: bool
) -> dict[str, str | None]:
    """Convert cells that are known to hold tags.

    Args:
        source_name: How messages refer to the source of the cells.
        cells: Delimited text, lists, or markers for an image without a tag.
        known_tags: The tags of an existing model, which are never split.
        splits_words: Whether spaces may separate tags.

    Returns:
        For each distinct text, a result of `format_tags`, or None if it stands for a missing label.

    Raises:
        TwinviewError: If a tag is malformed or uncertain, or two tags differ only in letter case.
    """
    first_cells = {cell.text: cell for cell in reversed(cells)}
    tags_by_text = {text: split_cell(text) for text in first_cells if not _is_missing_label(text)}
    tags_by_text = _split_ambiguous_separators(tags_by_text, known_tags, (",", None) if splits_words else (",",))
    for text, tags in tags_by_text.items():
        _validate_tags(first_cells[text], tags)

    names: list[str | None] = list(dict.fromkeys(tag for tags in tags_by_text.values() for tag in tags))
    spellings = match_class_spellings(unify_spellings(source_name, names, "tag"), known_tags)
    spelling_by_name = dict(zip(names, map(str, spellings), strict=True))
    labels = {text: format_tags(spelling_by_name[tag] for tag in tags) for text, tags in tags_by_text.items()}
    return {text: labels.get(text) for text in first_cells}


def split_cell(text: str) -> list[str]:
    """Split a cell at the separators that have no other meaning.

    Args:
        text: A list literal, delimited tags, or a marker for an image without a tag.

    Returns:
        The tags, without surrounding whitespace.
    """
    items = parse_collection(text)
    parts = TAG_SEPARATOR_PATTERN.split(text) if items is None else items
    tags = [tag for part in parts if (tag := part.strip())]
    return [] if len(tags) == 1 and NO_TAGS_PATTERN.fullmatch(tags[0]) else tags


def are_tag_sets(text_counts: Mapping[str, int]) -> bool:
    """Check whether cells leave no doubt that an image can have several tags.

    Args:
        text_counts: The number of rows with each text.

    Returns:
        Whether enough rows have several tags or none, and either a cell is a list or a tag occurs in different sets.
        The parts of a class name such as "tench; Tinca tinca" do not.
    """
    set_counts: Counter[frozenset[str]] = Counter()
    for text, count in text_counts.items():
        if not _is_missing_label(text):
            set_counts[frozenset(split_cell(text))] += count
    evidence_count = sum(count for tags, count in set_counts.items() if len(tags) != 1)
    has_shared_tag = max(Counter(tag for tags in set_counts for tag in tags).values(), default=0) > 1
    has_list = any(len(parse_collection(text) or ()) > 1 for text in text_counts)
    return (has_list or has_shared_tag) and evidence_count >= MIN_TAG_EVIDENCE_FRACTION * set_counts.total()


def _is_missing_label(text: str) -> bool:
    """Check for a marker such as "?", which in a table of 0/1 columns is the header of the only marked one."""
    tags = split_cell(text)
    if len(tags) != 1:
        return False
    return tags == ["-1"] or any(
        pattern.fullmatch(tags[0]) for pattern in (MISSING_VALUE_PATTERN, UNLABELED_MARKER_PATTERN)
    )


def _split_ambiguous_separators(
    tags_by_text: dict[str, list[str]], known_tags: Collection[str], separators: Sequence[str | None]
) -> dict[str, list[str]]:
    """Split at each of `separators`, with None for whitespace, where the other cells show that it separates tags."""
    delimited_texts = [text for text in tags_by_text if parse_collection(text) is None]
    has_other_separator = any(TAG_SEPARATOR_PATTERN.search(text) for text in delimited_texts)
    for separator in separators:
        names = {*known_tags, *(tag for tags in tags_by_text.values() for tag in tags)}
        if has_other_separator:  # Here "hot dog" is one tag, unless each of its parts is a tag too.
            combinations = {name for name in names if separator and names.issuperset(_split_name(name, separator))}
        else:
            combinations = names if separator or find_multi_label_names(names) else set()
        combinations = combinations.difference(known_tags)
        for text in delimited_texts:
            parts = (_split_name(tag, separator) if tag in combinations else [tag] for tag in tags_by_text[text])
            tags_by_text[text] = [tag for tags in parts for tag in tags]
        has_other_separator |= any(len(tags_by_text[text]) > 1 for text in delimited_texts)
    return tags_by_text


def _split_name(name: str, separator: str | None) -> list[str]:
    return [part.strip() for part in name.split(separator) if part.strip()]


def _validate_tags(cell: LabelCell, tags: list[str]) -> None:
    for tag in tags:
        if tag.endswith("?") or MISSING_VALUE_PATTERN.fullmatch(tag):
            problem = f"{tag!r} marks an uncertain or missing tag. Correct it, or empty the cell."
        elif NO_TAGS_PATTERN.fullmatch(tag) or UNLABELED_MARKER_PATTERN.fullmatch(tag):
            problem = f"{tag!r} contradicts the other tags. Remove it, or write only {NO_TAGS}."
        elif TAG_SEPARATOR_PATTERN.search(tag) or tag.startswith(("[", "{")):
            problem = f"{tag!r} is not a tag's name. Write the tags as in cat{TAG_SEPARATOR}dog."
        else:
            continue
        raise TwinviewError(f"{cell.describe()}: {problem}")
