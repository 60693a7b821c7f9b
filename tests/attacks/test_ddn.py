import pytest
import torch

from tropbench.attacks import Ddn, attack


@pytest.mark.filterwarnings("ignore")
def test_it_follows_foolbox(tropical):
    import foolbox

    model, images, labels = tropical
    # Without the top: on its flat spots, each library draws its own random directions.
    model, labels = model[:-1], model[:-1](images).argmax(1)
    theirs = foolbox.attacks.DDNAttack(steps=30).run(foolbox.PyTorchModel(model.eval(), (0, 1), "cpu"), images, labels)
    ours = attack(model, images, labels, gd=Ddn(steps=30))
    assert ours.success.all()
    torch.testing.assert_close(ours.images, theirs, rtol=0, atol=0.01)


def test_it_works_where_the_cross_entropy_has_no_gradient_left(linear):
    model, images, labels = linear
    for parameter in model.parameters():
        parameter *= 1e5
    assert attack(model, images, labels, gd=Ddn(steps=100)).success.all()
