"""The definitions of the experiments: their arms, the hypotheses that they test, and the metrics to plot."""

from collections.abc import Callable, Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any, NamedTuple

from twinview.config.layers import ConfigLayer, parse_layer
from twinview.config.types import LossName
from twinview.errors import TwinviewError, format_parameter, format_suggestions

# One row of a study's results: the arm's `series` and `value`, and the metrics that its experiment measures.
ResultRow = dict[str, Any]
RowFilter = Callable[[ResultRow], bool]


class Arm(NamedTuple):
    """One condition of an experiment.

    Attributes:
        series: The group of arms that it belongs to, which is one line in a plot.
        value: The level of the varied factor within that series.
        overrides: The settings that differ from the study's base recipe.
        is_supervised: Whether it trains with labels instead of the contrastive loss.
        relative_length: Number of training samples that it processes, relative to the other arms.
        predicted_transform: The augmentation setting whose effect a probe must predict from h and from z.
    """

    series: str
    value: Any
    overrides: ConfigLayer
    is_supervised: bool = False
    relative_length: float = 1
    predicted_transform: str | None = None

    @property
    def name(self) -> str:
        """The name by which `arms` selects it."""
        return format_arm_name(self.series, self.value)


class Hypothesis(NamedTuple):
    """The claim that the best arm of one set scores higher than the best arm of another.

    Attributes:
        text: The claim, as the report states it.
        higher: Selects the arms that should score higher.
        lower: Selects the arms that should score lower.
        metric: The metric to compare.
        lower_metric: The metric of the `lower` arms, if the claim compares two metrics.
    """

    text: str
    higher: RowFilter
    lower: RowFilter
    metric: str = "top1"
    lower_metric: str | None = None


class Experiment(NamedTuple):
    """A set of arms and the hypotheses that they test.

    Attributes:
        description: One sentence for the top of the report.
        arms: The conditions. Their run directories are numbered in this order, so a new arm must go last.
        hypotheses: The claims to test.
        axis_label: What the arms' values are, where they are numbers.
        plotted_metrics: The metrics to plot.
    """

    description: str
    arms: Sequence[Arm]
    hypotheses: Sequence[Hypothesis]
    axis_label: str | None = None
    plotted_metrics: Sequence[str] = ("top1",)

    def select_arms(self, names: Sequence[str]) -> Experiment:
        """Restrict the experiment to some of its arms.

        Args:
            names: Names of arms or of whole series. If empty, all arms are selected.

        Returns:
            A copy with only those arms, in their original order.

        Raises:
            TwinviewError: If a name is neither an arm nor a series.
        """
        if not names:
            return self
        known_names = dict.fromkeys(name for arm in self.arms for name in (arm.series, arm.name))
        for name in names:
            if name not in known_names:
                series_names = ", ".join(dict.fromkeys(arm.series for arm in self.arms))
                raise TwinviewError(
                    f"{format_parameter('arms', name)} is not an arm of this study."
                    f"{format_suggestions(name, known_names)} Its series are: {series_names}."
                )
        return self._replace(arms=[arm for arm in self.arms if arm.series in names or arm.name in names])


def format_arm_name(series: str, value: Any) -> str:
    """Format the name of an arm.

    Args:
        series: The arm's series.
        value: Its value within the series.

    Returns:
        A name such as "hard 0.3", or "crop then blur" for a pair of transforms.
    """
    if series in TRANSFORM_SETTINGS:
        return f"{series} then {value}"
    return f"{series} {value}".strip()


def match_arms(*series: str, values: Sequence[Any] = ()) -> RowFilter:
    """Create a filter for the rows of some arms.

    Args:
        *series: The series to match.
        values: The values to match within them. If empty, all match.

    Returns:
        A predicate on a row.
    """
    return lambda row: row["series"] in series and (not values or row["value"] in values)


# These cover the range of Wang & Liu's Table 1, 0.07 to 1, and include 0.3, where their accuracy peaks.
TEMPERATURES = (0.05, 0.1, 0.2, 0.3, 0.5, 1.0)
_LOWEST_TEMPERATURE = match_arms("ordinary", values=[0.05])
_HIGHEST_TEMPERATURE = match_arms("ordinary", values=[1.0])
TEMPERATURE_EXPERIMENT = Experiment(
    "Wang & Liu's Table 1: how τ and hard negatives trade uniformity against tolerance.",
    [
        *(
            Arm("ordinary", temperature, {"loss": "nt-xent", "temperature": temperature})
            for temperature in TEMPERATURES
        ),
        *(Arm("hard", temperature, {"loss": "hard", "temperature": temperature}) for temperature in TEMPERATURES),
        Arm("simple", "", {"loss": "simple"}),
        Arm("hard-simple", "", {"loss": "hard-simple"}),
    ],
    [
        Hypothesis("Uniformity falls with τ", _LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE, "uniformity"),
        Hypothesis("Tolerance rises with τ", _HIGHEST_TEMPERATURE, _LOWEST_TEMPERATURE, "tolerance"),
        Hypothesis(
            "Accuracy peaks at an intermediate τ",
            match_arms("ordinary", values=TEMPERATURES[1:-1]),
            match_arms("ordinary", values=[0.05, 1]),
        ),
        Hypothesis("The simple loss is worse than the ordinary loss", match_arms("ordinary"), match_arms("simple")),
        Hypothesis("Hard negatives improve the simple loss", match_arms("hard-simple"), match_arms("simple")),
        Hypothesis(
            "The hard loss stays more uniform at a high τ",
            match_arms("hard", values=[1.0]),
            _HIGHEST_TEMPERATURE,
            "uniformity",
        ),
    ],
    "τ",
    ("top1", "uniformity", "tolerance"),
)

TRANSFORM_SETTINGS: dict[str, ConfigLayer] = {
    "crop": {"crop_min": 0.08},
    "cutout": {"cutout": 1.0},
    "colour": {"jitter": 0.8, "grey": 0.2, "color_strength": 1.0},
    "sobel": {"sobel": 1.0},
    "noise": {"noise": 1.0},
    "blur": {"blur": 1.0},
    "rotate": {"turn": 1.0},
}
# The order in which `generate_views` applies the transforms, unless `reverse_order` is set.
TRANSFORM_ORDER = ("crop", "rotate", "colour", "blur", "sobel", "noise", "cutout")
NO_AUGMENTATION = ConfigLayer(
    flip=0.0, turn=0.0, tilt=0.0, jitter=0.0, grey=0.0, blur=0.0, cutout=0.0, noise=0.0, sobel=0.0, crop_min=1.0
)
# The strengths of SimCLR's Table 1.
COLOR_STRENGTHS = (0.125, 0.25, 0.5, 1.0)


def _create_transform_pair_arm(pair: Sequence[str], is_reversed: bool) -> Arm:
    """Create the arm that applies two transforms, and no others, to one of its two views."""
    first, second = sorted(pair, key=TRANSFORM_ORDER.index, reverse=is_reversed)
    overrides = (
        NO_AUGMENTATION | ConfigLayer(one_branch=True, views=2) | TRANSFORM_SETTINGS[first] | TRANSFORM_SETTINGS[second]
    )
    if is_reversed:
        overrides["reverse_order"] = True
    return Arm(first, second, overrides)


AUGMENTATION_EXPERIMENT = Experiment(
    "SimCLR's Figure 5 and Table 1: pairs of transforms on one branch, and the strength of color distortion.",
    [
        *(
            _create_transform_pair_arm(pair, is_reversed=False)
            for pair in combinations_with_replacement(TRANSFORM_SETTINGS, 2)
        ),
        *(Arm("contrastive", strength, {"color_strength": strength, "grey": 0.2}) for strength in COLOR_STRENGTHS),
        *(
            Arm("supervised", strength, {"color_strength": strength, "grey": 0.2}, is_supervised=True)
            for strength in COLOR_STRENGTHS
        ),
        *(_create_transform_pair_arm(pair, is_reversed=True) for pair in combinations(TRANSFORM_SETTINGS, 2)),
    ],
    [
        Hypothesis(
            "Crop with color distortion beats either alone",
            lambda row: {row["series"], row["value"]} == {"crop", "colour"},
            lambda row: row["series"] == row["value"] and row["value"] in ("crop", "colour"),
        ),
        Hypothesis(
            "Stronger color distortion helps contrastive training",
            match_arms("contrastive", values=[1]),
            match_arms("contrastive", values=[0.125]),
        ),
        Hypothesis(
            "Stronger color distortion hurts supervised training",
            match_arms("supervised", values=[0.125]),
            match_arms("supervised", values=[1]),
        ),
    ],
    "color strength s",
)

_NONLINEAR_HEAD = match_arms("head", values=["nonlinear"])
_WITH_ROTATION = match_arms("nonlinear head with", values=["rotation"])
HEAD_EXPERIMENT = Experiment(
    "SimCLR's Figure 8 and Table 3: the projection head, and the information that h retains and z loses.",
    [
        *(
            Arm("head", name, {"head_layers": layer_count})
            for layer_count, name in enumerate(("none", "linear", "nonlinear"))
        ),
        *(
            Arm(
                "nonlinear head with",
                name,
                parse_layer({"head_layers": 2, setting: probability}),
                predicted_transform=setting,
            )
            for name, setting, probability in (
                ("grey", "grey", 0.2),
                ("rotation", "turn", 1.0),
                ("noise", "noise", 0.5),
                ("sobel", "sobel", 0.5),
            )
        ),
    ],
    [
        Hypothesis("A nonlinear head beats a linear one", _NONLINEAR_HEAD, match_arms("head", values=["linear"])),
        Hypothesis("A nonlinear head beats none", _NONLINEAR_HEAD, match_arms("head", values=["none"])),
        Hypothesis("h beats z", _NONLINEAR_HEAD, _NONLINEAR_HEAD, "top1", "top1_z"),
        Hypothesis("h predicts the rotation better than z", _WITH_ROTATION, _WITH_ROTATION, "reads_h", "reads_z"),
    ],
    plotted_metrics=("top1", "top1_z"),
)

_LOSSES_WITHOUT_MINING: tuple[LossName, ...] = ("nt-logistic", "triplet")
_LOSSES_WITH_MINING: tuple[LossName, ...] = ("nt-logistic-semi-hard", "triplet-semi-hard")
LOSS_EXPERIMENT = Experiment(
    "SimCLR's Tables 4 and 5: NT-Xent against other losses, and the effect of normalization and τ.",
    [
        *(
            Arm("nt-xent", temperature, {"loss": "nt-xent", "temperature": temperature})
            for temperature in (0.05, 0.1, 0.5, 1.0)
        ),
        *(
            Arm("unnormalised", temperature, {"loss": "nt-xent", "temperature": temperature, "normalize": False})
            for temperature in (10, 100)
        ),
        *(
            Arm(loss, temperature, {"loss": loss, "temperature": temperature})
            for loss in (_LOSSES_WITHOUT_MINING[0], _LOSSES_WITH_MINING[0])
            for temperature in (0.2, 0.5)
        ),
        *(
            Arm(loss, margin, {"loss": loss, "margin": margin})
            for loss in (_LOSSES_WITHOUT_MINING[1], _LOSSES_WITH_MINING[1])
            for margin in (0.4, 0.8)
        ),
    ],
    [
        Hypothesis(
            "NT-Xent beats the other losses",
            match_arms("nt-xent"),
            match_arms(*_LOSSES_WITHOUT_MINING, *_LOSSES_WITH_MINING),
        ),
        Hypothesis(
            "Semi-hard mining improves the other losses",
            match_arms(*_LOSSES_WITH_MINING),
            match_arms(*_LOSSES_WITHOUT_MINING),
        ),
        Hypothesis("Normalization helps", match_arms("nt-xent"), match_arms("unnormalised")),
    ],
    "τ, or the triplet's margin",
)

SCALE_EXPERIMENT = Experiment(
    "SimCLR's Figures 7 and 9: batch size against training length, and the encoder's size.",
    [
        *(
            Arm(f"{length}x as long", batch_size, {"batch_size": batch_size}, relative_length=length)
            for length in (1, 3)
            for batch_size in (32, 128, 512)
        ),
        *(Arm("encoder", f"width {width:g}", {"width": width}) for width in (0.5, 1.0, 2.0)),
        *(Arm("encoder", f"depth {depth}", {"depth": depth}) for depth in (0, 4)),
    ],
    [
        Hypothesis("Longer training helps", match_arms("3x as long"), match_arms("1x as long")),
        Hypothesis(
            "A large batch helps a short run",
            match_arms("1x as long", values=[512]),
            match_arms("1x as long", values=[32, 128]),
        ),
        Hypothesis(
            "A wider encoder is better",
            match_arms("encoder", values=["width 2"]),
            match_arms("encoder", values=["width 0.5"]),
        ),
        Hypothesis(
            "A deeper encoder is better",
            match_arms("encoder", values=["depth 4"]),
            match_arms("encoder", values=["depth 0"]),
        ),
    ],
    "batch size",
)

EXPERIMENTS = {
    "temperature": TEMPERATURE_EXPERIMENT,
    "augment": AUGMENTATION_EXPERIMENT,
    "head": HEAD_EXPERIMENT,
    "loss": LOSS_EXPERIMENT,
    "scale": SCALE_EXPERIMENT,
}
