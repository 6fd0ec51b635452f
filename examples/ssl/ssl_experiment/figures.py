"""The figure that only this experiment has: accuracy against the feature metrics."""

from matplotlib.figure import Figure

from experiment_kit.figures import colour_of, key, legend, new_figure

from . import paper
from .study import METRICS, Study

_MARKERS = dict(zip(paper.METHODS, "sov^DPX", strict=True))


def metrics(study: Study) -> Figure | None:
    if not study.has_labels:
        return None
    encoders = list(dict.fromkeys(encoder for encoder, _ in study.experiments))
    figure, grid = new_figure(2 * len(encoders), len(METRICS) // 2, 1.0 + 4.6 * len(encoders), sharey=True)
    rows = dict(zip(encoders, grid.reshape(len(encoders), -1), strict=True))
    for experiment, variant, runs in study.rows():
        for axes, (name, title) in zip(rows[experiment.encoder], METRICS.items(), strict=True):
            axes.set(title=experiment.encoder, xlabel=title)
            finals = [run["final"][study.evaluation] for run in runs.values()]
            x, y = ([final[part] for final in finals] for part in (name, "linear_top1"))
            axes.plot(x, y, _MARKERS[experiment.method], color=colour_of(study, variant))
    for axes in grid[:, 0]:
        axes.set_ylabel("Linear top-1 (%)")
    methods = dict.fromkeys(method for _, method in study.experiments)
    keys = [key(paper.METHODS[method], marker=_MARKERS[method]) for method in methods]
    legend(figure, study, study.variants, keys if len(keys) > 1 else [])
    return figure
