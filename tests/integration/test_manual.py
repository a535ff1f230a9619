"""The manual agrees with the product: its examples run on small synthetic data, and print what it shows."""

import re
import runpy
import shlex
import shutil
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import pytest
import timm
from helpers.box_annotations import write_voc
from helpers.console import isolate_cli_process_settings  # noqa: F401
from helpers.defects import write_parts
from helpers.tag_and_value_data import write_striped_images, write_task_manifest
from helpers.videos import write_video

import twinview
from twinview.cli import main
from twinview.cli.app import COMMANDS, build_app
from twinview.commands import pretrain as pretrain_module
from twinview.methods import anomaly_input
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.training import builder

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(page for page in ROOT.glob("docs/**/*.md") if "_build" not in page.parts)]
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search("```(sh|python)\n", page.read_text())]
FLAG_PATTERN = re.compile(r"(?<![\w-])--(?:no-)?([a-z][a-z0-9-]+)")
# The flags of torchrun, SLURM and the Ray example.
THIRD_PARTY_FLAGS = {
    *("nnodes", "nproc-per-node", "rdzv-backend", "rdzv-endpoint"),
    *("nodes", "gpus-per-node", "ntasks-per-node", "requeue", "signal"),
    "actors",
}
# The manual's output is from real datasets, whose class names and findings differ from the synthetic data's.
MIN_MATCHING_LINE_FRACTION = 0.5
MIN_LINE_SIMILARITY = 0.75
# A sample manifest is not output, and the findings on a healthy run do not occur after a few steps.
UNCOMPARED_BLOCK_PREFIXES = ("path,", "Healthy.")


@pytest.fixture
def example_directory(pretrained_run_directory, labeled_directory, tmp_path, monkeypatch):
    """A working directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(labeled_directory / "train", "photos")
    shutil.copytree(labeled_directory, "labeled")
    shutil.copytree(pretrained_run_directory, "runs/mine")
    shutil.copy(labeled_directory / "test" / "dots" / "00.png", "query.png")
    write_parts(Path("parts"), good_count=32, defect_count=8, is_labeled=True)
    write_parts(Path("good"), good_count=4, defect_count=0, seed=1)
    write_parts(Path("test"), good_count=3, defect_count=3, seed=2, is_labeled=True)
    write_voc(Path("cells"))
    write_video(Path("clips/clip.mp4"), range(8))
    labeled_leaves = write_striped_images(Path("leaves"), 44)[:24]
    write_task_manifest(Path("tags.csv"), labeled_leaves, "tags")
    write_task_manifest(Path("values.csv"), labeled_leaves, "brightness")


@pytest.fixture
def minimal_training(monkeypatch):
    """Reduce every run to one small step, and create pretrained architectures without downloading their weights."""
    adjust_config_for_device = builder.adjust_config_for_device
    create_model = timm.create_model
    create_anomaly_config = anomaly_input.create_anomaly_config

    def shrink_recipe(recipe, *arguments):
        recipe = replace(recipe, batch_size=4, view_size=min(32, recipe.training_size), refit_bn=False)
        return adjust_config_for_device(recipe, *arguments)

    def create_one_step_schedule(recipe, batch_size, steps_per_epoch, *_):
        return TrainingSchedule(1, 0, steps_per_epoch, log_interval_steps=1, peak_lr=0.01)

    def skip_report(*arguments, **keywords):
        """Rendering takes seconds per run, and the `report` example covers it."""

    def create_small_anomaly_config(statistics, model, resolution=None):
        return create_anomaly_config(statistics, model, resolution=56)

    def create_offline_model(name, pretrained=False, **options):
        if "dinov2" in name:  # The examples need its interface, not its depth.
            options["depth"] = 2
        return create_model(name, pretrained and name.startswith("local-dir:"), **options)

    monkeypatch.setattr(builder, "adjust_config_for_device", shrink_recipe)
    monkeypatch.setattr(TrainingSchedule, "from_recipe", create_one_step_schedule)
    monkeypatch.setattr(TrainingSchedule, "fit_time_budget", lambda schedule, *_: schedule)
    monkeypatch.setattr(TrainingSchedule, "continue_from", lambda schedule, step, *_: replace(schedule, steps=step + 1))
    monkeypatch.setattr(anomaly_input, "create_anomaly_config", create_small_anomaly_config)
    monkeypatch.setattr(pretrain_module, "write_default_report", skip_report)
    monkeypatch.setattr(timm, "create_model", create_offline_model)


def fill_in_labels(manifest_path):
    """Label each selected image with the name of its directory, as the reader would by eye."""
    header, *rows = manifest_path.read_text().splitlines()
    rows = [row.replace(",,", f",{Path(row.split(',')[0]).parent.name},") for row in rows]
    manifest_path.write_text("\n".join([header, *rows]))


def run_shell_block(code):
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "twinview"
        main(arguments)
        if arguments[0] == "pick" and line.endswith(".csv"):
            fill_in_labels(Path(arguments[arguments.index("--out") + 1]))


def extract_wording(text):
    """Return the lines without their numbers and paths. A line of fewer than three words is data, and is dropped."""
    lines = ([word for word in line.split() if re.fullmatch(r"[A-Za-z'-]+[.,:]?", word)] for line in text.splitlines())
    return [" ".join(words) for words in lines if len(words) >= 3]


def assert_output_matches(documented_output, actual_output):
    documented_lines = extract_wording(documented_output)
    actual_lines = extract_wording(actual_output)
    unmatched = [line for line in documented_lines if not get_close_matches(line, actual_lines, 1, MIN_LINE_SIMILARITY)]
    assert len(unmatched) <= (1 - MIN_MATCHING_LINE_FRACTION) * len(documented_lines), (unmatched, actual_output)


@pytest.mark.usefixtures("example_directory", "minimal_training")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_manual_examples_print_documented_output(page, capsys):
    namespace = {}
    command_output = None
    for language, code in re.findall(r"```(sh|python|toml|text)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "toml":
            Path("recipe.toml").write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            run_shell_block(code)
            command_output = "".join(capsys.readouterr())
        elif not code.startswith(UNCOMPARED_BLOCK_PREFIXES):
            assert_output_matches(code, command_output)


def test_readme_links_point_to_existing_files():
    """Building the site checks the links of the other pages."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", README.read_text())
    assert len(targets) > 10
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_manual_tables_match_saved_benchmark_results():
    fill_tables = runpy.run_path(ROOT / "benchmarks" / "tables.py")["fill_tables"]
    assert [page.name for page in PAGES if fill_tables(page) != page.read_text()] == []


def test_manual_mentions_only_existing_flags():
    app = build_app()
    known_flags = {"help", "version", *THIRD_PARTY_FLAGS}
    for command in COMMANDS:
        for argument in app[command.__name__].assemble_argument_collection():
            known_flags.update(FLAG_PATTERN.findall(" ".join(argument.names)))
    mentions = {(page.name, flag) for page in PAGES for flag in FLAG_PATTERN.findall(page.read_text())}
    assert {(page_name, flag) for page_name, flag in mentions if flag not in known_flags} == set()


def test_changelog_starts_with_package_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == twinview.__version__
