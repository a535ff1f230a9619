"""The predictor head, which maps one view's projection to an estimate of another view's."""

from torch import Tensor, nn


class PredictorHead(nn.Module):
    """An MLP with batch norm in its one hidden layer, as in BYOL and SimSiam. It is not part of the saved model.

    Args:
        dim: The length D of its inputs and outputs.
        hidden_dim: The width of the hidden layer.
    """

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(dim, hidden_dim, bias=False),
            nn.BatchNorm1d(hidden_dim, track_running_stats=False),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_dim, dim),
        )

    def forward(self, projections: Tensor) -> Tensor:
        """Compute predictions, with the statistics of all views together.

        Args:
            projections: Shape (..., D).

        Returns:
            The same shape.
        """
        predictions: Tensor = self.layers(projections.flatten(0, -2))
        return predictions.view_as(projections)
