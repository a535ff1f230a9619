import json
import shutil

import pytest

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory


def create_metrics_record(step):
    return {"step": step, "epoch": step / 10, "loss": 1.0, "views_per_second": 100.0}


@pytest.fixture
def run_copy(pretrained_run_directory, tmp_path):
    return RunDirectory(shutil.copytree(pretrained_run_directory, tmp_path / "run"))


def test_acquire_lock_rejects_second_holder(tmp_path):
    run = RunDirectory(tmp_path)
    with run.acquire_lock(), pytest.raises(TwinviewError, match="locked by another process"), run.acquire_lock():
        pass


def test_acquire_lock_removes_new_directory_that_stays_empty(tmp_path):
    with RunDirectory(tmp_path / "run").acquire_lock():
        assert (tmp_path / "run").is_dir()
    assert not (tmp_path / "run").exists()


def test_read_existing_metadata_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(TwinviewError, match="already holds other files"):
        RunDirectory(tmp_path).read_existing_metadata()


def test_read_metrics_skips_corrupt_line_with_warning(tmp_path, caplog):
    run = RunDirectory(tmp_path)
    run.metrics_path.write_text(f"not JSON\n{json.dumps(create_metrics_record(1))}\n")
    assert run.read_metrics() == [create_metrics_record(1)]
    assert "1 corrupt line" in caplog.text


def test_read_metrics_ignores_unterminated_line_silently(tmp_path, caplog):
    run = RunDirectory(tmp_path)
    run.metrics_path.write_text(f'{json.dumps(create_metrics_record(1))}\n{{"step": 2')
    assert run.read_metrics() == [create_metrics_record(1)]
    assert caplog.text == ""


def test_truncate_metrics_deletes_later_steps(tmp_path):
    run = RunDirectory(tmp_path)
    for step in (1, 2, 3):
        run.append_metrics(create_metrics_record(step))
    run.truncate_metrics(2)
    assert [record["step"] for record in run.read_metrics()] == [1, 2]


def test_read_provenance_tolerates_corrupt_initial_model(run_copy):
    run_copy.initial_model_path.write_bytes(b"corrupt")
    assert len(run_copy.read_provenance().unlabeled) == 60


def test_load_reads_checkpoint_file_directly(run_copy):
    latest_path, _ = run_copy.checkpoint_paths
    assert twinview.load(latest_path).spec == twinview.load(run_copy.path).spec
