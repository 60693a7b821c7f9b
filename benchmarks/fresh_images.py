"""The detector of experiment=homology_paper, on test images that its run neither attacked, fitted on nor reported."""

from dataclasses import replace
from pathlib import Path

import torch
from common import arguments, show

from tropbench.commands.base import Context
from tropbench.commands.detect import FITTED
from tropbench.commands.setup import load_setup
from tropbench.detectors import load_detector
from tropbench.detectors.evaluation import quality
from tropbench.detectors.sets import ImageSet, attacked_sets
from tropbench.progress import silent
from tropbench.runner.compose import settings_for

options = arguments(__doc__, run="homology", n=50)
settings = replace(settings_for("detect", {"experiment": "homology_paper"}), store=options.store)
setup = load_setup(settings, Context(Path(options.run), print, silent))
fitted, test = load_detector(Path(options.run) / FITTED, setup.model), setup.dataset.test

attacked = setup.first_correct(settings.n).indices
seen = torch.cat([attacked, *settings.clean.draw(len(test), settings.seed, attacked)])
correct = setup.first_correct(len(test))
chosen = correct[~torch.isin(correct.indices, seen)][: options.n]
rest = torch.arange(len(test))
rest = rest[~torch.isin(rest, torch.cat([seen, chosen.indices]))]
clean = ImageSet("clean", None, rest, test.images(rest), torch.zeros(len(rest)), len(rest))
clean_scores = fitted.score(clean.images)

rows = []
for kappa in settings.kappa:
    for each in attacked_sets(setup.victim, setup.attack, chosen, settings.gd, kappa, clean, settings.seed):
        found = quality(clean_scores, fitted.score(each.images), fitted.threshold)
        rows.append([kappa, each.kind, len(each.images), 100 * found.flagged, found.auc])
print(f"{(clean_scores > fitted.threshold).sum()} of {len(rest):,} clean images are flagged.")
show(["κ", "set", "images", "flagged, %", "AUC"], rows)
