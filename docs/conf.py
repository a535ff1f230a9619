"""The Sphinx configuration of the manual. `make docs` builds it."""

from pathlib import Path

import twinview
from twinview.cli.app import build_app

project = "twinview"
release = twinview.__version__
html_title = "twinview"
html_theme = "furo"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True


def write_command_reference():
    """Write the help of every command as Markdown, which reference/commands.md includes."""
    build_directory = Path(__file__).with_name("_build")
    build_directory.mkdir(exist_ok=True)
    markdown = build_app().generate_docs(include_hidden=False)
    (build_directory / "commands.md").write_text(markdown[markdown.index("## twinview ") :], encoding="utf-8")


write_command_reference()
