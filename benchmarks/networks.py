"""The networks on which attacks are compared in every norm. The last two played no part in tuning facet."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from tropbench.data import Files, Mnist
from tropbench.models import Custom, LeNet5, LinearTop, SmallCnn, TropicalTop
from tropbench.training import Blueprint, PgdTraining, Trades, Training, trained

FASHION = Files(Path("/usr/share/datasets/fashion-mnist"))
BRIEF = Training(epochs=10, rate=0.002, schedule="cosine", shift=0)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def small_resnet(shape):
    def convolution(before, after, stride=1):
        return nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)

    layers = []
    for before, after in ((shape[0], 16), (16, 32)):
        block = Residual(*convolution(after, after), nn.ReLU(), *convolution(after, after))
        layers += [*convolution(before, after, 2), nn.ReLU(), block]
    return nn.Sequential(*layers, nn.AvgPool2d(2, ceil_mode=True))


@dataclass(frozen=True)
class Network:
    blueprint: Blueprint
    eps: dict[str, float] | None = None
    """Radii at which some images fall and some stand."""

    def load(self, store):
        """Its weights are frozen, which spares the peers their gradients."""
        data = self.blueprint.data.load()
        return trained(self.blueprint, data, store).model.requires_grad_(False), data


NETWORKS = {
    "lenet5-tropical": Network(Blueprint(LeNet5(), TropicalTop()), {"linf": 0.05, "l2": 0.75}),
    "fashion-linear": Network(Blueprint(SmallCnn(), LinearTop(), FASHION, BRIEF), {"linf": 4 / 255, "l2": 0.25}),
    "pgd-linear": Network(
        Blueprint(SmallCnn(), LinearTop(), Mnist(), BRIEF, objective=PgdTraining(eps=0.3)), {"linf": 0.3, "l2": 1.5}
    ),
    "fashion-pgd-tropical": Network(
        Blueprint(SmallCnn(), TropicalTop(), FASHION, BRIEF, objective=PgdTraining(eps=0.1)), {"linf": 0.1, "l2": 1.0}
    ),
    "pgd-tropical": Network(
        Blueprint(SmallCnn(), TropicalTop(), Mnist(), BRIEF, objective=PgdTraining(eps=0.3)), {"linf": 0.3, "l2": 1.5}
    ),
    "ordinary-tropical": Network(Blueprint(SmallCnn(), TropicalTop(), Mnist(), BRIEF), {"linf": 0.08, "l2": 1.0}),
    "fashion-trades-resnet": Network(
        Blueprint(
            Custom("networks:small_resnet"),
            LinearTop(None),
            FASHION,
            Training(epochs=3, rate=0.003, schedule="cosine", shift=0),
            objective=Trades(eps=0.05, steps=4),
        ),
        {"linf": 0.05, "l2": 0.5},
    ),
}
