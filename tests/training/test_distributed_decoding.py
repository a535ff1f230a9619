"""Tests of training data that no node can store."""

import json

from helpers.archives import create_members, decode_source, write_archive
from helpers.processes import run_ranks


def test_decode_across_processes_reads_each_image_in_one_process(tmp_path):
    path = write_archive(tmp_path / "a.zip", create_members("0.png", "1.png", "2.png") | {"3.png": b"corrupt"})
    stdout, _ = run_ranks("helpers.sharded_decoding_worker", str(path))
    expected = decode_source(path)
    assert json.loads(stdout) == [
        [names, expected.compute_fingerprint(), expected.skipped] for names in (["0.png", "1.png"], ["2.png", "3.png"])
    ]
