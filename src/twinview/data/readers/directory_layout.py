"""Inference of splits and classes from directory names.

The supported layouts are [WRAPPER/...][SPLIT/]CLASS/... and CLASS/SPLIT/..., where a wrapper is a directory that
contains everything below it and is neither a split nor a class.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from twinview.data.class_names import find_unlabeled_markers, format_classes_hint
from twinview.errors import format_parameter
from twinview.utils.logging import logger

PathParts = list[str]
# For each directory of images, the components of its path that remain to be interpreted.
PartsByDirectory = Mapping[str, PathParts]

# The canonical split for each recognized spelling.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pred", "predict", "prediction"), "unlabeled"),
}
# A split name within a lower-case directory name, such as `seg_train`, `testset` or `val2017`.
SPLIT_KEYWORD_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?=(set|data|images)?(?![a-z]))")
# Directory names that describe the kind of file and not a class.
GENERIC_NAMES = {"images", "image", "imgs", "img", "jpegimages", "data"}
SHARD_NAME_PATTERN = re.compile(
    r"(shard|part|chunk|batch|archive|folder|dir|images?|imgs?|data)[ _-]*\d+([ _-]*of[ _-]*\d+)?", re.IGNORECASE
)
# A message lists at most this many directory names, to stay readable.
MAX_LISTED_NAME_COUNT = 5


@dataclass(frozen=True)
class DirectoryLayout:
    """The annotations that directory names imply.

    Attributes:
        labels: The class of each directory that has one.
        splits: The split of each directory that has one.
        label_error: Why the classes are ambiguous, or None.
    """

    labels: Mapping[str, str]
    splits: Mapping[str, str]
    label_error: str | None


def parse_layout(directories: set[str], root: str) -> DirectoryLayout:
    """Infer the class and split of each directory.

    Args:
        directories: The directories that contain images, relative to `root` with forward slashes. "" is `root`.
        root: The name of the dataset's directory, for messages.

    Returns:
        The annotations, keyed by the elements of `directories`.
    """
    parts_by_directory = _remove_common_prefix(directories)
    splits: dict[str, str] = {}
    for split_depth in (0, 1):  # SPLIT/CLASS, then CLASS/SPLIT.
        subpaths = [parts[split_depth:] for parts in parts_by_directory.values() if len(parts) > split_depth]
        if split_by_name := _find_split_directories(subpaths):
            splits, parts_by_directory = _extract_splits(parts_by_directory, split_by_name, split_depth, root)
            break
    class_paths = _resolve_class_paths(parts_by_directory, root)
    children_by_class = _group_children(class_paths.values())
    label_error = _describe_non_class_names(root, set(children_by_class))
    if label_error is None and not splits:  # With splits, the depth of the classes is known.
        label_error = _describe_ambiguous_depth(root, children_by_class)
    labels = {directory: parts[0] for directory, parts in class_paths.items() if parts}
    return DirectoryLayout(labels, splits, label_error)


def _remove_common_prefix(directories: set[str]) -> PartsByDirectory:
    """Split each path into components, without the wrappers that extracting an archive often adds."""
    parts_by_directory = {
        directory: unicodedata.normalize("NFC", directory).split("/") if directory else [] for directory in directories
    }
    prefix = os.path.commonprefix(list(parts_by_directory.values()))  # noqa: RUF071 - it compares whole components
    return {directory: parts[len(prefix) :] for directory, parts in parts_by_directory.items()}


def _group_children(paths: Iterable[PathParts]) -> dict[str, set[str]]:
    """Map the first component of each path to the components that directly follow it."""
    children: dict[str, set[str]] = {}
    for parts in filter(None, paths):
        children.setdefault(parts[0], set()).update(parts[1:2])
    return children


def _parse_split_name(name: str) -> tuple[str, str]:
    """Return the split keyword in a name such as `seg_train` or `TestSet`, or "", and the name's other letters."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    match = SPLIT_KEYWORD_PATTERN.search(words)
    affix = re.sub("[^a-z]", "", SPLIT_KEYWORD_PATTERN.sub("", words))
    return (match[1] if match else ""), affix


def _find_split_directories(paths: list[PathParts]) -> dict[str, str]:
    """Map each first component that is a split to its canonical split. The result is empty without a training split."""
    children = _group_children(paths)
    keywords: dict[str, str] = {}
    affixes: dict[str, str] = {}
    for name in children:
        keywords[name], affixes[name] = _parse_split_name(name)
    train_names = {name for name in children if SPLIT_NAMES.get(keywords[name]) == "train"}
    if not train_names:
        return {}
    train_affixes = {affixes[name] for name in train_names}
    train_classes = {child for name in train_names for child in children[name]}

    # `test_tube` next to `train_station` is a class. Splits have the same affix, or contain the same classes.
    split_by_name = {
        name: SPLIT_NAMES[keyword]
        for name, keyword in keywords.items()
        if keyword and (not affixes[name] or affixes[name] in train_affixes or len(children[name] & train_classes) > 1)
    }
    if list(split_by_name.values()).count("val") > 1:  # Next to a validation split, `eval` is the test split.
        split_by_name |= {name: "test" for name in split_by_name if keywords[name].startswith("eval")}
    if len(set(split_by_name.values())) > 1:
        return split_by_name

    # Next to `bus` and `car`, `train` is a class, unless it alone has subdirectories.
    has_no_sibling_classes = len(split_by_name) == len(children)
    is_only_parent = train_names == {name for name in children if children[name]}
    if train_affixes == {""} and (has_no_sibling_classes or is_only_parent):
        return split_by_name
    return {}


def _extract_splits(
    parts_by_directory: PartsByDirectory, split_by_name: Mapping[str, str], split_depth: int, root: str
) -> tuple[dict[str, str], PartsByDirectory]:
    """Return each directory's split, and the components of its path from the class level down."""
    split_directory_names = {
        directory: parts[split_depth]
        for directory, parts in parts_by_directory.items()
        if len(parts) > split_depth and parts[split_depth] in split_by_name
    }
    subpaths = {directory: parts_by_directory[directory][split_depth + 1 :] for directory in split_directory_names}
    subpaths = _remove_wrappers_within_splits(subpaths, split_directory_names)

    splits: dict[str, str] = {}
    class_paths: dict[str, PathParts] = {directory: [] for directory in parts_by_directory}
    outside_paths = set()
    for directory, parts in parts_by_directory.items():
        if directory in split_directory_names:
            splits[directory] = split_by_name[split_directory_names[directory]]
            if splits[directory] != "unlabeled":
                class_paths[directory] = subpaths[directory] or parts[:split_depth]
        elif parts:
            outside_paths.add("/".join(parts[: split_depth + 1]))
            # This may be a second copy of the dataset, whose test images must stay held out.
            if split_names := [name for name in parts if name in split_by_name]:
                splits[directory] = split_by_name[split_names[0]]
    if outside_paths:
        logger.warning(
            f"Treating the images in {_format_names(outside_paths)} as unlabeled, because they are outside the split "
            f"directories of {root}."
        )
    return splits, class_paths


def _remove_wrappers_within_splits(
    subpaths: dict[str, PathParts], split_directory_names: Mapping[str, str]
) -> dict[str, PathParts]:
    """Remove the wrappers between each split and its classes, such as the second `train` in train/train/cat."""
    while wrapped_names := _find_wrapped_splits(subpaths, split_directory_names):
        subpaths = {
            directory: parts[1:] if split_directory_names[directory] in wrapped_names else parts
            for directory, parts in subpaths.items()
        }
    return subpaths


def _find_wrapped_splits(subpaths: PartsByDirectory, split_directory_names: Mapping[str, str]) -> set[str]:
    """Find the split directories whose only subdirectory is not a class."""
    subpaths_by_split = defaultdict[str, list[PathParts]](list)
    for directory, parts in subpaths.items():
        subpaths_by_split[split_directory_names[directory]].append(parts)
    trees = {split_name: _group_children(paths) for split_name, paths in subpaths_by_split.items()}
    classes = {name for tree in trees.values() if len(tree) > 1 for name in tree}

    wrapped_names = set()
    for split_name, tree in trees.items():
        for name in tree.keys() - classes:
            keyword, _ = _parse_split_name(name)
            if tree[name] or classes or keyword or name.lower() in GENERIC_NAMES:
                wrapped_names.add(split_name)
    # Wrappers with subdirectories are removed first, because those may turn out to be the classes.
    return {split_name for split_name in wrapped_names if any(trees[split_name].values())} or wrapped_names


def _resolve_class_paths(paths: PartsByDirectory, root: str) -> PartsByDirectory:
    """Remove the leading components that are not classes, so that each path is empty or starts with its class."""
    children = _group_children(paths.values())
    if markers := find_unlabeled_markers(children):
        logger.warning(f"Treating the images in {', '.join(sorted(markers))} of {root} as unlabeled.")
        paths = {directory: [] if markers.intersection(parts[:1]) else parts for directory, parts in paths.items()}
        remaining_names = list(children.keys() - markers)
        if len(remaining_names) == 1 and len(children[remaining_names[0]]) > 1:  # labeled/CLASS next to unlabeled/
            return _resolve_class_paths({directory: parts[1:] for directory, parts in paths.items()}, root)
    return _remove_initials(_remove_nesting(paths))


def _remove_nesting(paths: PartsByDirectory) -> PartsByDirectory:
    """Shorten NAME/cat and NAME/dog to cat and dog, if those are also classes next to NAME."""
    nonempty_paths = list(filter(None, paths.values()))
    top_names = {parts[0] for parts in nonempty_paths}
    outer_names = {parts[0] for parts in nonempty_paths if top_names.intersection(parts[1:]) - {parts[0]}}
    classes = top_names - outer_names
    nested_classes = defaultdict[str, set[str]](set)
    for parts in nonempty_paths:
        nested_classes[parts[0]].update(classes.intersection(parts[1:]))
    wrappers = {name for name in outer_names if len(nested_classes[name]) > 1}

    shortened_paths = dict(paths)
    for directory, parts in paths.items():
        if parts and parts[0] in wrappers:
            class_depth = next((depth for depth, name in enumerate(parts) if name in classes), 1)
            shortened_paths[directory] = parts[class_depth:]
    return shortened_paths


def _remove_initials(paths: PartsByDirectory) -> PartsByDirectory:
    """Shorten a/abbey to abbey, if every class is in a directory named for its initial, as in SUN397 and Places365."""
    nonempty_paths = list(filter(None, paths.values()))
    if not all(map(_starts_with_initial, nonempty_paths)):
        return paths
    # These datasets subdivide a few classes, as church/indoor and church/outdoor. If most classes have
    # subdirectories, those have another purpose.
    children = _group_children(parts[1:] for parts in nonempty_paths)
    subdivided_names = {name for name in children if children[name] and GENERIC_NAMES.isdisjoint(children[name])}
    if len(subdivided_names) > len(children) / 2:
        subdivided_names = set()
    return {
        directory: ["/".join(parts[1:3])] if subdivided_names.intersection(parts[1:2]) else parts[1:]
        for directory, parts in paths.items()
    }


def _starts_with_initial(parts: PathParts) -> bool:
    """Check for a letter followed by a word with that initial. In a/a_01, the letter itself is the class."""
    if len(parts) < 2 or len(parts[0]) != 1:
        return False
    return bool(re.match(rf"(?={re.escape(parts[0])}.)[^\W\d_]{{2}}", parts[1], re.IGNORECASE))


def _describe_non_class_names(root: str, names: set[str]) -> str | None:
    """Return an error message if the directories at the class level have generic names or are shards."""
    if len(names) < 2:
        return None
    if generic_names := [name for name in names if name.lower() in GENERIC_NAMES]:
        generic_name = min(generic_names)
        return (
            f"The directory {generic_name!r} in {root} is unlikely to be a class next to "
            f"{min(names - {generic_name})!r}. {_format_layout_hint()}"
        )
    if all(map(SHARD_NAME_PATTERN.fullmatch, names)):
        return (
            f"The directories {_format_names(names)} in {root} look like shards, not classes. "
            f"Pass the manifest with the labels as {format_parameter('data')}. {format_classes_hint()}"
        )
    return None


def _describe_ambiguous_depth(root: str, children: Mapping[str, set[str]]) -> str | None:
    """Return an error message if the subdirectories could be the classes, as in site1/cat and site2/cat."""
    if len(children) < 2:
        return None
    common_names = {name for name in set.intersection(*children.values()) if name.lower() not in GENERIC_NAMES}
    if len(common_names) < len(children) or all(map(str.isdecimal, common_names)):
        return None
    return (
        f"The classes of {root} are ambiguous: they could be the directories {_format_names(children)}, or their "
        f"subdirectories {_format_names(common_names)}. {_format_layout_hint()}"
    )


def _format_layout_hint() -> str:
    return (
        f"Pass the parent of the class directories as {format_parameter('data')}, name the split directories train "
        "and test, or list the labels in a CSV manifest."
    )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:MAX_LISTED_NAME_COUNT])
