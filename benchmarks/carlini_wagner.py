"""Time per image per pass of gd=plain against Foolbox's Carlini-Wagner attack."""

import foolbox
from common import arguments, network_and_images, show, timed

from tropbench.attacks import Plain, attack

options = arguments(__doc__, model="lenet5", n=1000, steps=40)
model, images, labels = network_and_images(options.model, "tropical", options.store, options.n)


def foolbox_microseconds(batch):
    method = foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=1, steps=options.steps, abort_early=False)
    wrapped = foolbox.PyTorchModel(model, (0, 1), "cpu")
    pairs = list(zip(images.split(batch), labels.split(batch), strict=True))
    _, seconds = timed(lambda: [method.run(wrapped, *pair) for pair in pairs])
    return 1e6 * seconds / (len(images) * options.steps)


theirs = {batch: foolbox_microseconds(batch) for batch in (len(images), 250, 100, 50, 25)}
attack(model, images[:4], labels[:4], gd=Plain(rounds=1, steps=2))  # Loads the compiled kernels.
# Our figure includes the entry checks, the verification, and the thinning batches as images finish.
result, seconds = timed(lambda: attack(model, images, labels, gd=Plain(rounds=5, steps=options.steps)))
ours = 1e6 * seconds / int(result.passes.sum())
rows = [[f"Foolbox, batch {batch}", time, ours / time] for batch, time in theirs.items()]
show(["attack", "microseconds per image per pass", "ours over it"], [["gd=plain", ours, 1.0], *rows])
