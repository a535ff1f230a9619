from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import pytest

from twinview.errors import TwinviewError, format_parameter, format_suggestions, require_extra, use_command_line_syntax

# The arguments of `format_parameter`, then their spelling in Python and on the command line.
SPELLINGS = [
    (("out",), "`out`", "--out"),
    (("batch_size", 0), "batch_size=0", "--batch-size 0"),
    (("out", PurePosixPath("my run")), "out='my run'", "--out 'my run'"),
    (("overwrite", True), "overwrite=True", "--overwrite"),
    (("report", False), "report=False", "--no-report"),
    (("lr_drops", (0.5, 0.9)), "lr_drops=(0.5, 0.9)", "--lr-drops 0.5 0.9"),
    (("data", "photos"), "data='photos'", "DATA photos"),
]


@pytest.mark.parametrize(("arguments", "expected", "_"), SPELLINGS)
def test_format_parameter_uses_python_syntax_by_default(arguments, expected, _):
    assert format_parameter(*arguments) == expected


@pytest.mark.parametrize(("arguments", "_", "expected"), SPELLINGS)
def test_format_parameter_uses_command_line_syntax_in_cli(arguments, _, expected):
    with use_command_line_syntax(["data"]):
        assert format_parameter(*arguments) == expected


def test_command_line_syntax_applies_to_worker_threads():
    with use_command_line_syntax(), ThreadPoolExecutor() as executor:
        assert executor.submit(format_parameter, "out").result() == "--out"


def test_command_line_syntax_is_restored_after_error():
    with pytest.raises(TwinviewError), use_command_line_syntax():
        raise TwinviewError
    assert format_parameter("out") == "`out`"


@pytest.mark.parametrize(("name", "expected"), [("tempreature", " Did you mean temperature?"), ("xyz", "")])
def test_format_suggestions_offers_only_similar_names(name, expected):
    assert format_suggestions(name, ["temperature", "seed"]) == expected


def test_require_extra_names_install_command():
    with pytest.raises(TwinviewError, match=r'pip install "\.\[onnx\]"'), require_extra("onnx", "ONNX export"):
        raise ImportError
