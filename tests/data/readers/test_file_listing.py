"""Recursive listing of image files."""

import os

from helpers.dataset_files import create_files
from helpers.synthetic_data import create_smooth_image, write_image

from twinview.data.readers.file_listing import list_files


def test_list_files_accepts_unusual_names(tmp_path):
    paths = ["cat/é [1]*.PNG", "cat/deep/er/a.jpg", "dog/new\nline.Jpeg", os.fsdecode(b"dog/\xff.png")]
    assert list_files(create_files(tmp_path, *paths, "notes.txt")) == (sorted(paths), ["notes.txt"])


def test_list_files_skips_hidden_and_system_entries(tmp_path):
    create_files(tmp_path, "cat/a.png", "cat/._a.jpg", ".git/a.png", "__MACOSX/a.png", "cat/.ipynb_checkpoints/a.png")
    assert list_files(tmp_path) == (["cat/a.png"], [])


def test_list_files_skips_run_directory(tmp_path):
    create_files(tmp_path, "a.png", "run/run.json", "run/images.json", "run/views.png")
    assert list_files(tmp_path) == (["a.png"], [])


def test_list_files_skips_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    assert list_files(tmp_path) == ([], [])


def test_list_files_terminates_on_link_cycles(tmp_path):
    root = create_files(tmp_path, "data/dog/a.png", "outside.png") / "data"
    (root / "dog" / "to-root").symlink_to(root)
    (root / "dog" / "to-ancestor").symlink_to(tmp_path)
    (root / "to-itself").symlink_to(root / "to-itself")
    assert list_files(root) == (["dog/a.png"], [])


def test_list_files_prefers_real_directory_name_to_link(tmp_path):
    create_files(tmp_path, "dog/a.png")
    (tmp_path / "a-link").symlink_to(tmp_path / "dog")
    assert list_files(tmp_path) == (["dog/a.png"], [])


def test_list_files_follows_link_to_external_directory(tmp_path):
    create_files(tmp_path, "data/dog/a.png", "external/b.png")
    (tmp_path / "data" / "owl").symlink_to(tmp_path / "external")
    assert list_files(tmp_path / "data") == (["dog/a.png", "owl/b.png"], [])


def test_list_files_includes_broken_link_to_image(tmp_path):
    (tmp_path / "broken.png").symlink_to(tmp_path / "missing.png")
    assert list_files(tmp_path) == (["broken.png"], [])


def test_list_files_recognizes_image_without_extension_by_content(tmp_path):
    write_image(create_files(tmp_path, "LICENSE") / "scan.001", create_smooth_image(), format="PNG")
    assert list_files(tmp_path) == (["scan.001"], ["LICENSE"])
