import inspect
import json
import shlex
import subprocess
import sys
from dataclasses import fields, is_dataclass

import pytest
from helpers.console import isolate_cli_process_settings  # noqa: F401
from helpers.processes import create_environment
from helpers.synthetic_data import create_smooth_image, write_image

import twinview
from twinview.cli import main
from twinview.cli.app import COMMANDS
from twinview.config.recipe import RECIPE_FIELDS

CLI_ONLY_PARAMETERS = {"more_runs", "json", "devices"}
PYTHON_ONLY_PARAMETERS = {"augment", "on_log"}
SMALL_MODEL_FLAGS = "--steps 2 --batch-size 8 --image-size 16 --width 0.25"
# For each command: its arguments, text that it prints, and a key of its JSON result.
COMMAND_EXAMPLES = {
    "demo": ("--out {out}", "60.0", "pictures"),
    "preview": ("{data} --out {out}.png", "Classes: across (20)", "exact_duplicates"),
    "convert": ("{data} --out {out}.json", "90 images with 90 labels", "config"),
    "adapt": ("{data} --out {out} --init {run}", "steps on 60 images", "recipe"),
    "pretrain": (f"{{data}} --out {{out}} --no-report {SMALL_MODEL_FLAGS}", "2 steps on 60 images", "last"),
    "evaluate": ("{run} {data}", "untrained", "verdict"),
    "report": ("{run} --out {out}.html", "Wrote", "findings"),
    "pick": ("{run} {data} --count 3 --out {out}.csv", "Wrote 3 selected images", "paths"),
    "finetune": ("{run} {data} --out {out} --labels 5 --steps 2", "The frozen probe scored", "scores"),
    "predict": ("{classifier} {data} --out {out}.csv", "Wrote 90 rows", "unfamiliar_images"),
    "anomalies": ("{run} {data} --out {out}.csv", "of 90 images", "threshold"),
    "cluster": ("{run} {data} --count 3 --out {out}.csv", "Wrote 3 clusters", "sizes"),
    "audit": ("{run} {data} --out {out}.csv", "Findings among 90 images", "findings"),
    "embed": ("{run} {data} --out {out}.npz", "Wrote 90 rows", "size"),
    "search": ("{run} {data} --query {data}/test/dots/00.png", "1.0000  test/dots/00.png", "results"),
    "duplicates": ("{run} {data}", "0 groups of duplicates among 90 images", "groups"),
    "distill": (f"{{run}} {{data}} --out {{out}} --encoder compact {SMALL_MODEL_FLAGS}", "Student: compact", "student"),
    "export": ("{run} --format timm --out {out}", "timm.create_model", "load_with"),
    "study": (f"head {{data}} --out {{out}} --arms head {SMALL_MODEL_FLAGS}", "head nonlinear", "claims"),
    "cache": ("", "MB in", "entries"),
}
# The demo takes too long to run again here. tests/commands/test_demo.py checks its real result.
DEMO_RESULT = {
    "models": [{"name": "raw pixels", "few_labels": [{"top1": 60.0}, {"top1": 85.0}], "linear": {"top1": 95.0}}],
    "pictures": ["views.png", "report.html"],
}


@pytest.fixture(scope="module")
def classifier_directory(pretrained_run_directory, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli") / "classifier"
    twinview.finetune(pretrained_run_directory, labeled_directory, directory)
    return directory


def get_flag_defaults(command):
    """Return the default of each parameter, with the dataclasses of grouped flags flattened."""
    defaults = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.default):
            defaults |= {field.name: field.default for field in fields(parameter.default)}
        else:
            defaults[name] = parameter.default
    return defaults


def run_failing_command(arguments, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    assert exit_info.value.code != 0
    return capsys.readouterr()


def test_commands_cover_every_public_function():
    non_commands = {"Encoder", "Recipe", "TwinviewError", "configure_runtime", "load", "show_progress"}
    assert {command.__name__ for command in COMMANDS} == set(twinview.__all__) - non_commands


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_command_flags_match_python_parameters(command):
    expected_names = set(inspect.signature(getattr(twinview, command.__name__)).parameters) - PYTHON_ONLY_PARAMETERS
    if "settings" in expected_names:
        expected_names = expected_names - {"settings"} | set(RECIPE_FIELDS)
    assert set(get_flag_defaults(command)) - CLI_ONLY_PARAMETERS == expected_names


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_command_defaults_match_python_defaults(command):
    python_parameters = inspect.signature(getattr(twinview, command.__name__)).parameters
    for name, default in get_flag_defaults(command).items():
        if name in python_parameters and default is not inspect.Parameter.empty:
            python_default = python_parameters[name].default
            assert default == (None if python_default == () else python_default), name


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_command_forwards_every_flag(command, monkeypatch):
    class CallRecorded(Exception):
        pass

    python_signature = inspect.signature(getattr(twinview, command.__name__))

    def record_call(*arguments, **keywords):
        raise CallRecorded(python_signature.bind(*arguments, **keywords).arguments)

    monkeypatch.setattr(twinview, command.__name__, record_call)
    positional_values = []
    keyword_values = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            positional_values.append(name)
        elif is_dataclass(parameter.default):
            keyword_values[name] = type(parameter.default)(
                **{field.name: field.name for field in fields(parameter.default)}
            )
        elif parameter.kind is parameter.KEYWORD_ONLY and name not in CLI_ONLY_PARAMETERS:
            keyword_values[name] = name
    with pytest.raises(CallRecorded) as call_info:
        command(*positional_values, **keyword_values)
    received = call_info.value.args[0]
    received |= received.pop("settings", {})
    assert received == {name: name for name in get_flag_defaults(command).keys() - CLI_ONLY_PARAMETERS - {"more_data"}}


def test_help_does_not_import_torch():
    script = "import sys; from twinview.cli import main; main(['pretrain', '--help']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], env=create_environment(), capture_output=True).returncode == 0


def test_help_lists_every_recipe_field(capsys):
    main(["pretrain", "--help"])
    help_text = capsys.readouterr().out
    assert [name for name in RECIPE_FIELDS if f"--{name.replace('_', '-')}" not in help_text] == []


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_command_prints_result_as_text_and_as_json(
    command, pretrained_run_directory, classifier_directory, labeled_directory, tmp_path, monkeypatch, capsys
):
    name = command.__name__
    template, expected_text, expected_key = COMMAND_EXAMPLES[name]
    paths = {"run": pretrained_run_directory, "classifier": classifier_directory, "data": labeled_directory}
    arguments = [name, *(argument.format(out=tmp_path / "out", **paths) for argument in shlex.split(template))]
    function = getattr(twinview, name)
    results = [DEMO_RESULT] if name == "demo" else []

    def compute_result_once(*arguments, **keywords):
        if not results:
            results.append(function(*arguments, **keywords))
        return results[0]

    monkeypatch.setattr(twinview, name, compute_result_once)
    main(arguments)
    assert expected_text in capsys.readouterr().out
    main([*arguments, "--json"])
    assert expected_key in json.loads(capsys.readouterr().out)


def test_column_flags_select_manifest_columns(pretrained_run_directory, labeled_directory, tmp_path):
    rows = [f"{path},{path.parent.name},unused" for path in sorted(labeled_directory.glob("test/*/*"))]
    manifest_path = tmp_path / "scans.csv"
    manifest_path.write_text("\n".join(["Scan,Finding,label", *rows]))
    flags = ["--path-column=Scan", "--label-column=Finding", f"--out={tmp_path / 'classifier'}"]
    main(["finetune", str(pretrained_run_directory), str(manifest_path), *flags])
    assert list(twinview.load(tmp_path / "classifier").classes) == ["across", "dots", "down"]


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--batch-size", "1"], "--batch-size must be greater than or equal to 2; got 1"),
        (["--loss", "best"], "nt-xent"),
        (["--config", "none.toml"], "none.toml"),
    ],
)
def test_invalid_argument_is_reported_on_stderr_only(labeled_directory, tmp_path, capsys, flags, expected_text):
    output = run_failing_command(["pretrain", labeled_directory, "--out", tmp_path / "run", *flags], capsys)
    assert expected_text in output.err
    assert output.out == ""


def test_error_spells_positional_argument_in_upper_case(pretrained_run_directory, labeled_directory, tmp_path, capsys):
    arguments = ["predict", pretrained_run_directory, labeled_directory, "--out", tmp_path / "predictions.csv"]
    assert f"MODEL {pretrained_run_directory} is an encoder" in run_failing_command(arguments, capsys).err


def test_output_escapes_control_characters_in_file_names(pretrained_run_directory, tmp_path, capsys):
    query_path = write_image(tmp_path / "[red]\x1b[2J.png", create_smooth_image())
    main(["search", str(pretrained_run_directory), str(tmp_path), "--query", str(query_path)])
    assert "[red]\\x1b[2J.png" in capsys.readouterr().out
