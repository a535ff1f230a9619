from twinview.reporting.report_figures import create_training_charts


def test_create_training_charts_omits_metrics_that_were_not_logged():
    history = [{"step": 1, "loss": 1.0, "top1": 0.5, "mean_rank": 2.0}]
    assert [chart.title for chart in create_training_charts(history)] == ["Loss", "Rank of the positive"]
