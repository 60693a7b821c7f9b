"""An ImageNet ResNet18 on real photos: start-up in a large folder, memory, and facet against DDN in the same time."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import skimage.data
from adv_lib.attacks import ddn
from common import arguments, show, timed
from norms import judged
from PIL import Image, ImageOps
from processes import run_command

import tropbench.attacks.search
from tropbench.attacks import attack
from tropbench.cli import main
from tropbench.data import Files
from tropbench.data.classes import _imagenet
from tropbench.models import NoTop, Timm, logits_of

MODEL = Timm(id="resnet18.a1_in1k")
TIMM = ["model=timm", f"model.id={MODEL.id}", "data=files"]
PHOTOS = {"n02123159": "chelsea", "n07920052": "coffee", "n03773504": "rocket", "n04266014": "astronaut"}
"""scikit-image's photos, under the classes that come nearest."""


def folder_of(root, copies, synsets):
    """Each class gets variants of one photo. Beyond 100 of them, files are links."""
    for number, synset in enumerate(synsets):
        (root / synset).mkdir(parents=True)
        photo = (
            Image.fromarray(getattr(skimage.data, PHOTOS.get(synset) or "chelsea")())
            if synset in PHOTOS or not number
            else None
        )
        for copy in range(copies):
            if photo:
                ImageOps.crop(photo, copy % 40).save(first := root / synset / f"{copy}.jpg", quality=95 - copy // 40)
            else:
                os.link(first, root / synset / f"{copy}.jpg")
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


def memory(root, large):
    few, store = folder_of(root / "few", 20, PHOTOS), f"store={root / 'store'}"
    # A top of 1,000 classes needs a picture of each.
    for part, copies in {"train": 1, "test": 1}.items():
        folder_of(root / "thousand" / part, copies, _imagenet()[0])
    tropical = [f"data.path={root / 'thousand'}", "top=tropical", "model.frozen=true", "train.epochs=1"]
    quick = ["norm=linf", "eps=4/255"]
    commands = [
        ["audit", large, "n=4", *quick],
        *(["audit", few, f"n={n}", *quick] for n in (4, 40)),
        ["attack", few, "n=4", "gd.effort=0.25"],
        ["attack", few, "n=40", *quick],
        ["train", *tropical],
        ["train", folder_of(root / "more", 45, PHOTOS), "top=tropical", "train.epochs=1"],
    ]
    # Without labels, the images count as right, however little the top has learnt.
    loose = f"data.path={Path(folder_of(root / 'loose', 40, ['n02123159']).partition('=')[2], 'n02123159')}"
    rows = [[" ".join(words).replace(f"{root}/", ""), *run_command(*words, *TIMM, store)] for words in commands]
    (checkpoint,) = sorted((root / "store").glob("checkpoints/*.safetensors"), key=os.path.getmtime)[:1]
    for words in (["attack", "n=4", "gd.effort=0.25"], ["audit", "n=40", *quick]):
        rows.append(
            [f"{' '.join(words)}, tropical", *run_command(*words, f"checkpoint={checkpoint}", "data=files", loose)]
        )
    show(["command", "seconds", "peak MB"], rows, ".0f")


def against_ddn(root):
    folder_of(root / "four", 1, PHOTOS)
    images = (
        Files(root / "four", **MODEL.framing())
        .prepared(Files(root / "four", **MODEL.framing()).read(), False)
        .test.images()
    )
    model = MODEL.build(images.shape[1:], 1000, NoTop()).eval().requires_grad_(False)
    labels, rows = logits_of(model, images).argmax(1), []
    _, trial = timed(lambda: ddn(model, images.clone(), labels, steps=10))
    for bits, levels in ((None, None), (8, 256)):
        ours, seconds = timed(partial(attack, model, images, labels, bits=bits))
        steps = round(10 * seconds / trial)
        theirs, their_seconds = judged(model, images, labels, "l2", partial(ddn, steps=steps, levels=levels))
        rows.append(
            [
                bits,
                float(ours.l2.mean()),
                float(theirs.mean()),
                int((ours.l2 < theirs).sum()),
                seconds,
                their_seconds,
                steps,
            ]
        )
    show(["bits", "facet's mean L2", "DDN's", "facet is nearer on", "seconds", "DDN's", "its steps"], rows, ".4g")


options = arguments(__doc__, parts="start,memory,ddn")
with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    large = folder_of(root / "large", 50, _imagenet()[0]) if options.parts != "ddn" else ""
    for name, work in {"start": start_up, "memory": partial(memory, large=large), "ddn": against_ddn}.items():
        if name in options.parts:
            work(root)
