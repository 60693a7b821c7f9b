"""An ImageNet ResNet18 on real photos: start-up in a large folder, memory, and facet against DDN in the same time."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import skimage.data
from adv_lib.attacks import ddn
from common import arguments, judged, show, timed
from PIL import Image, ImageOps
from processes import run_command

import tropbench.attacks.search
from tropbench.attacks import Facet, attack
from tropbench.cli import main
from tropbench.data import Files
from tropbench.data.classes import _imagenet
from tropbench.models import NoTop, Timm, logits_of

MODEL = Timm(id="resnet18.a1_in1k")
TIMM = ["model=timm", f"model.id={MODEL.id}", "data=files"]
PHOTOS = ("chelsea", "coffee", "rocket", "astronaut")
OTHER_PHOTOS = ("brick", "clock", "hubble_deep_field", "retina")
"""All are scikit-image's. These played no part in tuning."""
BRIEF_EFFORT = 0.3
"""About as long as DDN's 100 steps."""


def as_seen(folder):
    data = Files(folder, **MODEL.framing())
    return data.prepared(data.read(), for_training=False).test


def four_photos(root):
    """Their files, the model, and its predictions, which serve as their labels."""
    (root / "four").mkdir()
    for name in PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).save(root / "four" / f"{name}.jpg", quality=95)
    test = as_seen(root / "four")
    model = MODEL.build(test.shape, 1000, NoTop()).eval().requires_grad_(False)
    return test.sources, model, logits_of(model, test.images()).argmax(1)


def folder_of(root, copies):
    """ImageNet's layout. A class has 40 crops of its photo, and beyond those its files are links."""
    for file, label in zip(FILES, LABELS, strict=True):
        (folder := root / _imagenet()[0][label]).mkdir(parents=True)
        for copy in range(copies):
            if copy < 40:
                ImageOps.crop(Image.open(file), copy // 2).save(folder / f"{copy}.jpg", quality=95 - copy % 2)
            else:
                os.link(folder / f"{copy % 40}.jpg", folder / f"{copy}.jpg")
    return f"data.path={root}"


def start_up(root):
    """The seconds from the model's being built to the first search, which ends the run."""
    times, build = [], Timm.build
    Timm.build = lambda *args: (build(*args), times.append(time.perf_counter()))[0]

    def stop(search):
        times.append(time.perf_counter())
        raise KeyboardInterrupt

    usual, tropbench.attacks.search.Search.run = tropbench.attacks.search.Search.run, stop
    began = time.perf_counter()
    main(["attack", *TIMM, f"data.path={root / 'large'}", "n=20", f"out={root / 'out'}", f"store={root / 'store'}"])
    Timm.build, tropbench.attacks.search.Search.run = build, usual
    show(["from the command's start", "from the model's being ready"], [[times[-1] - began, times[-1] - times[0]]])


def memory(root):
    few, large, quick = folder_of(root / "few", 40), f"data.path={root / 'large'}", ["norm=linf", "eps=4/255"]
    # The last output's number gives the top its 1,000 classes.
    outputs = ",".join(f"{_imagenet()[0][label]}:{333 * place}" for place, label in enumerate(LABELS))
    tropical = [few, "top=tropical", "top.features=null", "model.frozen=true", f"data.classes={{{outputs}}}"]
    commands = {
        "audit eps= n=4, of 50,000 files": ["audit", large, "n=4", *quick],
        "audit eps= n=4": ["audit", few, "n=4", *quick],
        "audit eps= n=40": ["audit", few, "n=40", *quick],
        "attack n=4 gd.effort=0.1": ["attack", few, "n=4", "gd.effort=0.1"],
        "attack eps= n=40": ["attack", few, "n=40", *quick],
        "train, frozen, tropical": ["train", *tropical],
        "attack n=4 gd.effort=0.1, tropical": ["attack", *tropical, "n=4", "gd.effort=0.1"],
        "audit eps= n=40, tropical": ["audit", *tropical, "n=40", "norm=linf", "eps=0.1", "effort=0.2"],
        "train, tropical": ["train", *tropical[:3], tropical[-1], "train.epochs=1", "train.validation=0.01"],
    }
    for name, words in commands.items():
        seconds, megabytes = run_command(*words, *TIMM, f"store={root / 'store'}")
        print(f"{name}: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)


def against_ddn(root):
    (root / "other").mkdir()
    for name in OTHER_PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).save(root / "other" / f"{name}.jpg", quality=95)
    model, images, rows = NETWORK, as_seen(root / "other").images(), []
    labels = logits_of(model, images).argmax(1)
    _, trial = timed(lambda: ddn(model, images.clone(), labels, steps=10))
    for effort, bits, steps in ((1, None, None), (1, 8, None), (BRIEF_EFFORT, None, 100)):
        ours, seconds = timed(partial(attack, model, images, labels, gd=Facet(effort=effort), bits=bits))
        steps = steps or round(12 * seconds / trial)  # A fifth more, so that DDN never has the less time.
        peer = partial(ddn, steps=steps, levels=bits and 2**bits)
        theirs, their_seconds = judged(model, images, labels, "l2", peer)
        means = float(ours.l2.mean()), float(theirs.mean())
        rows.append([effort, bits, *means, int((ours.l2 < theirs).sum()), seconds, their_seconds, steps])
    header = ["effort", "bits", "facet's mean L2", "DDN's", "facet is nearer on", "seconds", "DDN's", "its steps"]
    show(header, rows, ".4g")


options = arguments(__doc__, parts="start,memory,ddn")
with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    FILES, NETWORK, LABELS = four_photos(root)
    folder_of(root / "large", 12_500)
    for name, work in {"start": start_up, "memory": memory, "ddn": against_ddn}.items():
        if name in options.parts:
            work(root)
