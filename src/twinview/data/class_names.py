"""Rules that decide which labels are classes and how classes are ordered. They apply to every source of labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from twinview.config.types import TaskName
from twinview.errors import format_parameter

# What people, pandas and spreadsheets write for a missing label. `NA` and `none` are omitted: they are often classes.
MISSING_VALUE_PATTERN = re.compile(
    r"\?+|-+|#?n/a|#(div/0|value|ref|num|null)!|#name\?|nan|null|<na>|tbd|todo", re.IGNORECASE
)
# What people write for an image that has no tag.
NO_TAGS_PATTERN = re.compile(r"none|\(none\)|no[ _-]?tags?", re.IGNORECASE)
# What annotation tools export for an image without a label.
UNLABELED_MARKER_PATTERN = re.compile(
    r"[\W_]*(un|not?[ _-]?)(labell?ed|labels?|annotated|annotations?|tagged)[\W_]*", re.IGNORECASE
)
# A class of objects that carry a label, such as bottles. Next to it, `no_label` is the opposite class.
WITH_LABEL_PATTERN = re.compile(r"(with|has)?[ _-]?labels?", re.IGNORECASE)
# The decimal separator may be a comma.
NUMBER_PATTERN = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
# A number in any locale's spelling, with a currency sign before it or a unit after it.
QUANTITY_PATTERN = re.compile(
    r"(?P<currency>[$€£¥])? ?(?P<number>[+-]?[.,]?\d[\d.,'’ ]*?([eE][+-]?\d+)?) ?"
    r"(?P<unit>([^\W\d]|[%‰°$€£¥])([^\W\d]|[ /°]|\^?[23](?!\d))*\.?)?"
)
# Group 1 is the integer without a zero fraction, so `1.0` gives `1`.
INTEGER_PATTERN = re.compile(r"(-?\d+)(?:[.,]0+)?")
# A number with a fraction that is not zero. Its integer part may be in groups of three digits.
FRACTION_PATTERN = re.compile(r"[+-]?\d*([.,'’ ]\d{3})*([.,]0*[1-9]\d*([eE][+-]?\d+)?|([.,]0*)?[eE]-\d+)")
# A list, set or tuple literal, or tags joined by `;` or `|`.
TAG_COLLECTION_PATTERN = re.compile(r"\[.+\]|\{.+\}|\(.+,.+\)|.*\w *[;|] *\w.*", re.DOTALL)
# These also occur within class names, so they separate tags only if every part is itself a class.
AMBIGUOUS_SEPARATOR_PATTERNS = (re.compile(r" *[,/+&\n] *| or | and "), re.compile(r"\s+"))

# Grades and ratings have few levels, so up to this many distinct numbers are always classes: the first limit applies
# if some have a fraction, and the second if all are integers.
MAX_FRACTIONAL_CLASSES = 11
MAX_UNCHECKED_INTEGER_CLASSES = 20
# The fraction of distinct labels that must be numbers. A column of measurements may also hold notes such as "unknown".
MIN_NUMERIC_FRACTION = 0.9
# Integers that rarely repeat are identifiers or measurements.
MIN_IMAGES_PER_INTEGER_CLASS = 2
# Class indices may have gaps. The highest must be below this multiple of the number of classes.
MAX_INDEX_RANGE_RATIO = 2
# Integers that are not indices count as classes if the largest class is at most this multiple of the smallest.
MAX_CLASS_SIZE_RATIO = 2


def sort_classes(names: Iterable[str]) -> list[str]:
    """Put class names in class-index order.

    Args:
        names: The labels, which may repeat.

    Returns:
        The distinct names, in numeric order if all are numbers and otherwise in lexicographic order.
    """
    sorted_names = sorted(set(names))
    if all(map(NUMBER_PATTERN.fullmatch, sorted_names)):
        return sorted(sorted_names, key=_parse_number)
    return sorted_names


def find_unlabeled_markers(names: Collection[str]) -> set[str]:
    """Find the names that stand for a missing label, such as `no_label`, `_unlabeled` and -1.

    Args:
        names: All distinct labels of a dataset, since the meaning of one depends on the others.

    Returns:
        The subset of `names` that are not classes.
    """
    markers = set(filter(UNLABELED_MARKER_PATTERN.fullmatch, names))
    if any(map(WITH_LABEL_PATTERN.fullmatch, names)):
        markers = {name for name in markers if not name.lower().endswith(("label", "labels"))}
    value_by_name = {name: _parse_number(name) for name in names if NUMBER_PATTERN.fullmatch(name)}
    values = set(value_by_name.values())
    negative_values = {value for value in values if value < 0}
    # -1 is a class in the binary encoding {-1, 1}, and on a scale with other negative values.
    if negative_values == {-1} and values != {-1, 1}:
        markers.update(name for name, value in value_by_name.items() if value == -1)
    return markers


def find_multi_label_names(names: Collection[str]) -> set[str]:
    """Find the names that combine several tags, or that are a class followed by a question mark.

    Args:
        names: All distinct labels of a dataset, since the meaning of one depends on the others.

    Returns:
        The subset of `names` that do not identify a single class.
    """
    combinations = {name for name in names if _is_class_combination(name, names)}
    return (
        find_unconfirmable_names(names)
        | combinations
        | _find_space_separated_tags(names)
        | _find_comma_separated_tags(names)
    )


def find_unconfirmable_names(names: Collection[str]) -> set[str]:
    """Find the names that are not classes even if the task is stated to be single-label.

    Args:
        names: All distinct labels of a dataset.

    Returns:
        The names that are lists of tags, or a class followed by a question mark.
    """
    return {
        name
        for name in names
        if TAG_COLLECTION_PATTERN.fullmatch(name) or (name.endswith("?") and name.rstrip("? ") in names)
    }


def get_name_rules(task: TaskName) -> list[dict[str, str]]:
    """Get the rules that a new class or tag must pass, so that a manifest with it reads back unchanged.

    Args:
        task: The task that the manifest states.

    Returns:
        Each rule's `message`, and the `pattern` of the names that it refuses. A pattern matches a whole name in any
        letter case, and has the same meaning in JavaScript with the flags `isu`.
    """
    rules = {
        f"{MISSING_VALUE_PATTERN.pattern}|{UNLABELED_MARKER_PATTERN.pattern}|-1([.,]0*)?": "is read as a missing label",
        r".+\?": "is read as an uncertain label",
        r"[\[{].+|\(.+,.*\)|.+[;|\n].+": "is read as a list of tags",
    }
    if task == "multi-label":
        rules[NO_TAGS_PATTERN.pattern] = "is read as an image without tags"
        rules[r".*[;|,].*|[\[{]|\(\)"] = "contains a character that separates tags"
    return [{"pattern": pattern, "message": f"This name {reason}."} for pattern, reason in rules.items()]


def are_continuous_values(names: Collection[str]) -> bool:
    """Detect labels that are a regression target beyond doubt, unlike integers, which may be class ids.

    Args:
        names: All distinct labels of a dataset.

    Returns:
        Whether they are more than `MAX_FRACTIONAL_CLASSES` numbers, some of them fractional. They may have a unit.
    """
    quantities = [quantity for name in names if (quantity := QUANTITY_PATTERN.fullmatch(name))]
    # The rest of a numbered class name, as in "1.2 cat", would match as a unit that occurs once.
    unit_counts = Counter(quantity["unit"] for quantity in quantities)
    numbers = [quantity["number"] for quantity in quantities if unit_counts[quantity["unit"]] > 1]
    if len(numbers) <= MAX_FRACTIONAL_CLASSES or len(numbers) < MIN_NUMERIC_FRACTION * len(names):
        return False
    return any(FRACTION_PATTERN.fullmatch(number) for number in numbers)


def are_measurements(label_counts: Mapping[str, int]) -> bool:
    """Detect labels that are a regression target, such as an age.

    Args:
        label_counts: The number of images with each label.

    Returns:
        Whether the labels are numbers that look like a measured quantity instead of class ids.
    """
    if are_continuous_values(label_counts):
        return True
    names = list(filter(NUMBER_PATTERN.fullmatch, label_counts))
    if len(names) < MIN_NUMERIC_FRACTION * len(label_counts):
        return False
    if not all(map(INTEGER_PATTERN.fullmatch, names)):
        return len(names) > MAX_FRACTIONAL_CLASSES
    is_zero_padded = any(re.match(r"0\d", name) for name in names)
    if is_zero_padded or len(names) <= MAX_UNCHECKED_INTEGER_CLASSES:
        return False
    counts = [label_counts[name] for name in names]
    if sum(counts) < MIN_IMAGES_PER_INTEGER_CLASS * len(names):
        return True
    values = list(map(_parse_number, names))
    are_indices = 0 <= min(values) <= 1 and max(values) < MAX_INDEX_RANGE_RATIO * len(values)
    is_balanced = min(counts) >= MIN_IMAGES_PER_INTEGER_CLASS and max(counts) <= MAX_CLASS_SIZE_RATIO * min(counts)
    return not (are_indices or is_balanced)


def format_classes_hint() -> str:
    """Format the sentence that tells the user how to confirm labels that were rejected as classes."""
    return f"If they are the classes, list them in a text file and pass it as {format_parameter('classes')}."


def _parse_number(name: str) -> float:
    return float(name.replace(",", "."))


def _is_class_combination(name: str, names: Collection[str]) -> bool:
    """Check whether `name` consists of several other names, such as "cat/dog" next to "cat" and "dog"."""
    for pattern in AMBIGUOUS_SEPARATOR_PATTERNS:
        parts = pattern.split(name)
        if len(parts) > 1 and all(part in names for part in parts):
            return True
    return False


def _find_comma_separated_tags(names: Collection[str]) -> set[str]:
    """Find names whose comma-separated parts all recur in other names, unlike those of "tench, Tinca tinca"."""
    parts_by_name = {name: {part.strip() for part in name.split(",")} for name in names}
    part_counts = Counter(part for parts in parts_by_name.values() for part in parts)
    return {
        name
        for name, parts in parts_by_name.items()
        if len(parts) > 1 and all(part_counts[part] > 1 for part in parts) and not NUMBER_PATTERN.fullmatch(name)
    }


def _find_space_separated_tags(names: Collection[str]) -> set[str]:
    """Find combinations of tags that never occur alone, where most names are another name plus one word."""
    words_by_name = {name: frozenset(name.split()) for name in names}
    word_sets = set(words_by_name.values())
    extended_names = {
        name for name, words in words_by_name.items() if any(words - {word} in word_sets for word in words)
    }
    vocabulary = frozenset[str]().union(*word_sets)
    has_more_names_than_words = len(names) > len(vocabulary)
    if has_more_names_than_words and len(extended_names) > len(names) / 2:
        return extended_names
    return set()
