"""Finding the model that the settings name, and making the data's labels its outputs."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from tropbench.commands.model_settings import ModelExperiment
from tropbench.data import Dataset, Split
from tropbench.data.classes import for_outputs, is_imagenet, require_right_order
from tropbench.data.dataset import UNLABELLED
from tropbench.errors import Inapplicable, require
from tropbench.models import Custom, NoTop, accuracy, logits_of
from tropbench.models.inference import require_classifier
from tropbench.training import Checkpoint, Standard, load_checkpoint, stored_checkpoint

_CLASSES_CHECKED, _IMAGES_CHECKED = 20, 160


@dataclass(frozen=True)
class Found:
    dataset: Dataset
    model: nn.Module | None
    """None if it has yet to be trained."""
    checkpoint: Checkpoint | None = None
    is_labelled: bool = True


def find(settings: ModelExperiment) -> Found:
    raw = settings.data.read()
    if settings.checkpoint:
        checkpoint = load_checkpoint(
            settings.checkpoint, settings.model if isinstance(settings.model, Custom) else None
        )
        # A model that was trained on a part of such files is tested on the other part alone, wherever they now lie.
        dataset = settings.data.prepared(raw, for_training=checkpoint.held_out and bool(raw.class_names))
        require(
            checkpoint.shape == dataset.shape,
            f"checkpoint {checkpoint.path} takes images of {checkpoint.shape}, but the data's are {dataset.shape}",
        )
        is_own = set(dataset.class_names) <= set(checkpoint.class_names)
        return _fitted(settings, Found(dataset, checkpoint.model, checkpoint), checkpoint.class_names, is_own)
    if isinstance(settings.top, NoTop) and not settings.always_trains:
        dataset = settings.data.prepared(raw, for_training=False)
        sample = dataset.test.subset(slice(_IMAGES_CHECKED))
        if settings.model.is_trained(dataset.shape, dataset.classes, partial(accuracy, split=sample)):
            if not isinstance(settings.objective, Standard):
                raise Inapplicable("objective has no effect on weights that are used as they are: run train first")
            return _fitted(settings, Found(dataset, settings.build(dataset.shape, dataset.classes)))
    dataset = settings.data.prepared(raw, for_training=True)
    require(len(dataset.train), "this model needs training, but the data holds only a test set")
    stored = stored_checkpoint(settings.blueprint, dataset, settings.store)
    return Found(dataset, stored.model if stored else None, stored)


def _fitted(settings: ModelExperiment, found: Found, learnt: tuple[str, ...] = (), is_own: bool = False) -> Found:
    """For a model that was trained elsewhere or earlier, whose outputs may not be the data's classes."""
    model, dataset, is_ordered = found.model, found.dataset, settings.data.classes is not None
    assert model is not None
    outputs = require_classifier(model, dataset.test.images(slice(2))).shape[1]
    is_labelled, is_known = (
        bool(dataset.test.labels[0] != UNLABELLED),
        is_ordered or is_own or is_imagenet(dataset.class_names),
    )
    dataset = for_outputs(dataset, outputs, is_ordered, learnt)
    if not is_labelled:
        dataset = replace(dataset, test=_labelled_by(model, dataset.test.subset(slice(getattr(settings, "n", None)))))
    elif not is_known:
        sample = _several_of_each_class(dataset.test)
        require_right_order(sample.labels.numpy(), _labelled_by(model, sample).labels.numpy(), dataset.class_names)
    return replace(found, dataset=dataset, is_labelled=is_labelled)


def _labelled_by(model: nn.Module, split: Split) -> Split:
    return replace(
        split, labels=torch.cat([logits_of(model, split.images(rows)).argmax(1) for rows in split.batches()])
    )


def _several_of_each_class(split: Split) -> Split:
    labels = split.labels.numpy()
    classes = list(dict.fromkeys(labels.tolist()))[:_CLASSES_CHECKED]
    rows = [np.flatnonzero(labels == label)[: _IMAGES_CHECKED // len(classes)] for label in classes]
    return split.subset(torch.from_numpy(np.concatenate(rows)))
