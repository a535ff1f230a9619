"""Train an image encoder on unlabeled images, and a classifier from a few labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinview.checkpoint.loading import load as load
    from twinview.commands.adapt import adapt as adapt
    from twinview.commands.anomalies import anomalies as anomalies
    from twinview.commands.audit import audit as audit
    from twinview.commands.cache import cache as cache
    from twinview.commands.cluster import cluster as cluster
    from twinview.commands.convert import convert as convert
    from twinview.commands.demo import demo as demo
    from twinview.commands.distill import distill as distill
    from twinview.commands.duplicates import duplicates as duplicates
    from twinview.commands.embed import embed as embed
    from twinview.commands.evaluate import evaluate as evaluate
    from twinview.commands.export import export as export
    from twinview.commands.finetune import finetune as finetune
    from twinview.commands.pick import pick as pick
    from twinview.commands.predict import predict as predict
    from twinview.commands.pretrain import pretrain as pretrain
    from twinview.commands.preview import preview as preview
    from twinview.commands.report import report as report
    from twinview.commands.search import search as search
    from twinview.commands.study import study as study
    from twinview.config.recipe import Recipe as Recipe
    from twinview.errors import TwinviewError as TwinviewError
    from twinview.models.encoder import Encoder as Encoder
    from twinview.utils.console import show_progress as show_progress
    from twinview.utils.runtime import configure_runtime as configure_runtime

__version__ = "0.3.0"

# The public names are imported on first use: importing torch takes seconds, and `twinview --help` does not need it.
_MODULE_BY_NAME = {
    "Encoder": "models.encoder",
    "Recipe": "config.recipe",
    "TwinviewError": "errors",
    "adapt": "commands.adapt",
    "anomalies": "commands.anomalies",
    "audit": "commands.audit",
    "cache": "commands.cache",
    "cluster": "commands.cluster",
    "configure_runtime": "utils.runtime",
    "convert": "commands.convert",
    "demo": "commands.demo",
    "distill": "commands.distill",
    "duplicates": "commands.duplicates",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "finetune": "commands.finetune",
    "load": "checkpoint.loading",
    "pick": "commands.pick",
    "predict": "commands.predict",
    "pretrain": "commands.pretrain",
    "preview": "commands.preview",
    "report": "commands.report",
    "search": "commands.search",
    "show_progress": "utils.console",
    "study": "commands.study",
}
_PUBLIC_PACKAGES = ("estimators", "losses", "metrics")

__all__ = list(_MODULE_BY_NAME)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME, *_PUBLIC_PACKAGES})


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_PACKAGES:
        return import_module(f"twinview.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'twinview' has no attribute {name!r}")
    return getattr(import_module(f"twinview.{_MODULE_BY_NAME[name]}"), name)
