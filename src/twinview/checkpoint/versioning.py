"""Replacement of a finished classifier by its update, which archives the earlier version.

An update is trained as a complete run in a hidden subdirectory. Renaming that subdirectory commits it. Its files then
replace the run's files one at a time, so model.safetensors is always a complete model. If the process is killed, the
next `finetune` call on the run repeats that last step.
"""

import shutil
from pathlib import Path

from twinview.checkpoint import migration
from twinview.checkpoint.run_directory import UPDATE_DIRECTORY_NAME, RunDirectory
from twinview.utils.atomic_io import create_staging_directory, link_or_copy

COMMITTED_DIRECTORY_NAME = ".committed"
VERSIONS_DIRECTORY_NAME = "versions"
PREVIOUS_MODEL_NAME = "model-previous.safetensors"


def get_staging_run(run: RunDirectory) -> RunDirectory:
    """Return the run in which an update is trained.

    Args:
        run: The classifier to update.

    Returns:
        A hidden subdirectory of `run`, which need not exist.
    """
    return RunDirectory(run.path / UPDATE_DIRECTORY_NAME)


def commit_update(run: RunDirectory) -> Path:
    """Archive the current classifier, and replace it with the finished update.

    Args:
        run: The classifier. The caller must hold its lock.

    Returns:
        The directory of the archived version.

    Raises:
        TwinviewError: If a file cannot be written. The run then still holds a complete model.
    """
    version_directory = _archive_current_version(run)
    link_or_copy(run.model_path, run.path / PREVIOUS_MODEL_NAME)
    get_staging_run(run).path.rename(run.path / COMMITTED_DIRECTORY_NAME)
    finish_committed_update(run)
    return version_directory


def finish_committed_update(run: RunDirectory) -> None:
    """Install the files of a committed update, if there is one.

    Args:
        run: The classifier. The caller must hold its lock.
    """
    update = RunDirectory(run.path / COMMITTED_DIRECTORY_NAME)
    if not update.path.exists():
        return
    for path in (*_list_version_files(update), *update.checkpoint_paths):
        if path.exists():
            link_or_copy(path, run.path / path.name)
        else:
            (run.path / path.name).unlink(missing_ok=True)
    with create_staging_directory(run.path) as staging_directory:  # A partly deleted update must not look committed.
        update.path.rename(staging_directory / COMMITTED_DIRECTORY_NAME)


def discard_staged_update(run: RunDirectory) -> None:
    """Delete an update that was not committed, if there is one.

    Args:
        run: The classifier.
    """
    shutil.rmtree(get_staging_run(run).path, ignore_errors=True)


def _list_version_files(run: RunDirectory) -> list[Path]:
    """List the files that make up one version, starting with the model."""
    return [
        run.model_path,
        run.initial_model_path,
        run.manifest_path,
        run.metadata_path,
        run.metrics_path,
        run.estimate_path,
        run.scores_path,
        run.label_changes_path,
    ]


def _archive_current_version(run: RunDirectory) -> Path:
    """Link the run's files into the next numbered directory under versions/, and return that directory."""
    versions_directory = run.path / VERSIONS_DIRECTORY_NAME
    latest_number = max((int(path.name) for path in versions_directory.glob("*") if path.name.isdecimal()), default=0)
    latest_version = RunDirectory(versions_directory / str(latest_number))
    if latest_version.model_path.exists() and latest_version.model_path.samefile(run.model_path):
        return latest_version.path  # An interrupted commit has already archived this version.
    if latest_number == 0:
        first_version = RunDirectory(versions_directory / "1")
        if migration.archive_unversioned_model(run.path / PREVIOUS_MODEL_NAME, first_version.model_path):
            latest_number = 1
    version_directory = versions_directory / str(latest_number + 1)
    with create_staging_directory(versions_directory) as staging_directory:
        staged_version = staging_directory / "version"
        for path in filter(Path.exists, _list_version_files(run)):
            link_or_copy(path, staged_version / path.name)
        staged_version.rename(version_directory)
    return version_directory
