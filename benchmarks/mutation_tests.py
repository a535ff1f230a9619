"""Check that the tests detect deliberate bugs: python benchmarks/mutation_tests.py

Each mutation is applied to a copy of the project, which has no access to the shared datasets, and the tests of its
component run on that copy. The exit status is 1 if a mutation survives.
"""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from harness import PROJECT_DIRECTORY, ResultFile, create_temporary_directory

TEST_PATHS_BY_COMPONENT = {
    "Losses": ["tests/losses"],
    "Optimizer": ["tests/optim"],
    "Augmentation": ["tests/transforms"],
    "Splits": ["tests/evaluation/test_splits.py"],
}
FAILED_TEST_PATTERN = re.compile(r"^FAILED \S+::(\w+)", re.MULTILINE)


class Mutation(NamedTuple):
    """One deliberate bug.

    Attributes:
        component: A key of `TEST_PATHS_BY_COMPONENT`.
        description: The resulting fault.
        path: The file to change, relative to the package's directory.
        original: Text that occurs exactly once in that file.
        replacement: The text that replaces it.
    """

    component: str
    description: str
    path: str
    original: str
    replacement: str


MUTATIONS = (
    Mutation(
        "Losses",
        "NT-Xent's gradient lacks the factor 1/τ",
        "losses/kernels.py",
        "log_odds.sigmoid() / config.temperature",
        "log_odds.sigmoid()",
    ),
    Mutation(
        "Losses",
        "The keys get no gradient",
        "losses/contrastive.py",
        "anchor_gradients.add_(key_gradients.T)",
        "anchor_gradients",
    ),
    Mutation(
        "Losses",
        "The hard loss rounds its number of negatives down",
        "losses/kernels.py",
        "(1 - ROUNDING_TOLERANCE)).ceil()",
        "(1 - ROUNDING_TOLERANCE)).floor()",
    ),
    Mutation(
        "Optimizer",
        "LARS omits weight decay from the update norm",
        "optim/lars.py",
        "_foreach_norm(updates)",
        "_foreach_norm(gradients)",
    ),
    Mutation(
        "Optimizer",
        "LARS applies the trust ratio to biases",
        "optim/factory.py",
        '"use_trust_ratio": False',
        '"use_trust_ratio": True',
    ),
    Mutation(
        "Augmentation",
        "Crops are uniform in edge length instead of area",
        "transforms/parameters.py",
        "(min_area, 1, len(pending_indices))",
        "(min_area**0.5, 1, len(pending_indices)) ** 2",
    ),
    Mutation(
        "Augmentation",
        "The hue shift has the wrong sign",
        "transforms/color.py",
        "hue + (hue_shift[",
        "hue + (-hue_shift[",
    ),
    Mutation(
        "Augmentation",
        "Views are paired with the wrong images",
        "transforms/multi_view.py",
        "% len(pixels)",
        '// (len(parameters["box"]) // len(pixels))',
    ),
    Mutation(
        "Splits",
        "A group is divided between training and test sets",
        "evaluation/splits.py",
        "if group_ids is None:",
        "if True:",
    ),
    Mutation(
        "Splits",
        "The validation set includes test images",
        "evaluation/splits.py",
        "select_holdout_indices(train_indices, targets",
        "select_holdout_indices(labeled_indices, targets",
    ),
)


def copy_project():
    """Return a temporary copy of the source, the tests and pytest's configuration."""
    directory = create_temporary_directory() / "project"
    for name in ("src", "tests"):
        shutil.copytree(PROJECT_DIRECTORY / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(PROJECT_DIRECTORY / "pyproject.toml", directory)
    return directory


def run_tests(directory, test_paths):
    """Run pytest on the project copy in `directory` until the first failure, and return the completed process."""
    command = [sys.executable, "-m", "pytest", "--quiet", "--exitfirst", *test_paths]
    environment = os.environ | {"PYTHONPATH": str(directory / "src")}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def find_failing_test(mutation):
    """Return the name of the first test that fails under `mutation`, or None if it survives."""
    directory = copy_project()
    source_path = directory / "src" / "twinview" / mutation.path
    source = source_path.read_text(encoding="utf-8")
    if (match_count := source.count(mutation.original)) != 1:
        sys.exit(f"Expected {mutation.original!r} once in {mutation.path}, but it occurs {match_count} times.")
    source_path.write_text(source.replace(mutation.original, mutation.replacement), encoding="utf-8")
    match = FAILED_TEST_PATTERN.search(run_tests(directory, TEST_PATHS_BY_COMPONENT[mutation.component]).stdout)
    return match[1] if match else None


def main():
    # A test that fails without a mutation would appear to detect every one.
    control_run = run_tests(copy_project(), [path for paths in TEST_PATHS_BY_COMPONENT.values() for path in paths])
    if control_run.returncode:
        sys.exit(f"The tests fail without a mutation:\n{control_run.stdout}")

    results = ResultFile("mutation_tests")
    survivors = []
    for mutation in MUTATIONS:
        test_name = find_failing_test(mutation)
        results.add_row(component=mutation.component, mutation=mutation.description, caught_by=test_name)
        if test_name is None:
            survivors.append(mutation.description)
    if survivors:
        sys.exit(f"No test detects these mutations: {'; '.join(survivors)}.")


if __name__ == "__main__":
    main()
