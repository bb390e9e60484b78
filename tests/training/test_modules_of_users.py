"""Any layout of batch, network and training step."""

from copy import deepcopy

import lightning as L
import pytest
import torch
from helpers import people, trainer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from training.users import (
    GROUP,
    SLACK,
    Net,
    Scorer,
    X,
    Y,
    assert_fair_and_useful,
    chance,
    loader,
    mlp,
    spread,
    train,
)  # fmt: skip

import derand_torch as dr

RECORDS = [{"x": x, "y": y, "sex": g, "name": "someone"} for x, y, g in zip(X, Y, GROUP, strict=True)]


class Plainest(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(5, 1)
        self.problem = dr.Problem(abs(dr.tpr(group=0) - dr.tpr(group=1)) <= 0.02, dr.precision() >= 0.7)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        x, y, group = batch
        return self.problem(self(x), y, group)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Validating(Plainest):
    def validation_step(self, batch, _):
        x, y, group = batch
        self.log("val_loss", self.problem(self(x), y, group))


@pytest.mark.parametrize("kind", [Plainest, Validating])
def test_a_problem_and_two_callbacks_are_all_it_takes(kind):
    lagrangian, post = dr.Lagrangian(), dr.Derandomize(dr.VarBin(seed=0), dr.Hashing(seed=0))
    trainer(lagrangian, post, max_epochs=10).fit(kind(), loader(shuffle=True), loader(*people(200, seed=1)))
    p = chance(lagrangian.ensemble, X)
    assert spread(p[Y == 1], GROUP[Y == 1]) <= 0.02 + 1e-7
    assert (p * Y).sum() / p.sum() >= 0.7 - 1e-7
    assert list(post.models) == ["varbin", "hashing"]
    for model in post.models.values():
        decisions = model(X)
        assert isinstance(model, nn.Module)
        assert (decisions != Y).float().mean() < 0.27
        assert spread(decisions[Y == 1], GROUP[Y == 1]) < 0.08
        assert [model(X[i : i + 1]).item() for i in range(10)] == decisions[:10].tolist()


def test_dict_batches():
    module = Scorer(step=lambda self, batch: self.problem(self(batch["x"]), batch["y"], batch["sex"]))
    assert_fair_and_useful(train(module, DataLoader(RECORDS, 100, shuffle=True))[0])


def test_labels_in_a_dict_handed_to_forward_are_neither_needed_nor_hashed():
    net = Net(lambda self, batch: self.layer(batch["x"]), layer=nn.Linear(5, 1))
    module = Scorer(net, step=lambda self, batch: self.problem(self(batch), batch["y"], batch["sex"]))
    lagrangian, post = train(module, DataLoader(RECORDS, 100), strategies=[dr.Hashing()])
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, {"x": X}))
    model = post.models["hashing"]
    assert torch.equal(model({"x": X}), model({"x": X, "y": 1 - Y, "sex": GROUP}))


def test_keyword_inputs_without_the_labels_among_them():
    net = Net(lambda self, a, b, labels=None: self.layer(torch.cat([a, b], 1)), layer=nn.Linear(5, 1))

    def step(self, batch):
        x, y, group = batch
        return self.problem(self(a=x[:, :2], b=x[:, 2:], labels=y), y, group)

    lagrangian, post = train(Scorer(net, step=step))
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, a=X[:, :2], b=X[:, 2:]))
    assert (post.models["varbin"](b=X[:, 2:], a=X[:, :2]) != Y).float().mean() < 0.35


def test_an_optional_mask_that_is_all_ones_in_the_first_batch_is_kept():
    mask = torch.ones_like(X)
    mask[300:, 0] = 0
    net = Net(lambda self, x, mask=1: self.layer(x * mask), layer=nn.Linear(5, 1))
    module = Scorer(net, step=lambda self, b: self.problem(self(b[0], mask=b[3]), b[1], b[2]))
    lagrangian, _ = train(module, loader(X, Y, GROUP, mask))
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, X, mask=mask))


@pytest.mark.parametrize(
    ("net", "scores"),
    [
        (mlp, lambda self, x: self.net(x).squeeze()),
        (mlp, lambda self, x: self.forward(x)[:, 0]),
        (lambda: mlp(2), lambda self, x: self(x)),
        (lambda: nn.Sequential(mlp(2), nn.LogSoftmax(1)), lambda self, x: self(x)),
        (lambda: Net(lambda self, x: (x, self.mlp(x)), mlp=mlp()), lambda self, x: self(x)[1]),
        (lambda: Net(lambda self, x: {"logit": self.mlp(x)}, mlp=mlp()), lambda self, x: self(x)["logit"]),
        (lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(5, 8)), nn.Linear(8, 1)), lambda s, x: s(x)),
        (mlp, lambda self, x: [self(x + 1), self(x), self(x - 1)][1]),
    ],
    ids=["submodule", "forward", "two logits", "log softmax", "tuple", "dict", "spectral", "called thrice"],
)
def test_wherever_the_scores_come_from(net, scores):
    module = Scorer(net(), step=lambda self, batch: self.problem(scores(self, batch[0]), *batch[1:]))
    assert_fair_and_useful(train(module)[0])


def test_a_branch_that_starts_at_zero_is_part_of_the_network():
    net = Net(
        lambda self, x: self.fixed(x).add_(self.branch(x)), fixed=nn.Linear(5, 1), branch=nn.Linear(5, 1)
    )
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    net.fixed.weight.requires_grad_(False)
    assert_fair_and_useful(train(Scorer(net))[0])


def test_the_model_holds_nothing_of_the_recording():
    class Whole(Plainest):
        def forward(self, x):
            return 2 * self.net(x)

    _, post = train(Whole(), max_epochs=2)
    for part in post.models["varbin"].modules():
        assert not {"log", "forward"} & set(vars(part))
    assert torch.equal(deepcopy(post.models["varbin"])(X), post.models["varbin"](X))


def test_images_with_batch_norm_and_dropout():
    images = torch.randn(600, 2, 4, 4) * 0.3 + X[:, :2, None, None]
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 1)
    )
    lagrangian, post = train(Scorer(net), loader(images, Y, GROUP, shuffle=True))
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, images))
    assert net[1].num_batches_tracked == 48  # reading the rows added none
    assert net.training
    model = post.models["varbin"].train()
    assert torch.equal(model(images)[:20], torch.cat([model(image[None]) for image in images[:20]]))


def test_tokens_padded_to_each_batchs_length():
    words = (X[:, :2] * 2).round().clamp(-6, 6).long() + torch.tensor([7, 20])
    texts = [torch.cat([pair, torch.full((i // 100,), 27)]) for i, pair in enumerate(words)]

    def collate(rows):
        return pad_sequence([texts[i] for i in rows], batch_first=True), Y[rows], GROUP[rows]

    net = Net(lambda self, ids: self.words(ids).sum(1), words=nn.Embedding(28, 1, padding_idx=0))
    nn.init.zeros_(net.words.weight)
    lagrangian, post = train(Scorer(net), DataLoader(range(600), 100, collate_fn=collate))
    padded = pad_sequence(texts, batch_first=True)
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, padded))
    assert torch.equal(post.models["varbin"](padded[:100]), post.models["varbin"](padded[:100, :2]))


@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_their_loss_optimizer_and_scheduler(solver):
    def step(self, batch):
        x, y, group = batch
        scores = self(x)[:, 0]
        loss = F.binary_cross_entropy_with_logits(scores, y.float()) + (self.net.weight[0, 4] + 0.2).square()
        self.log("loss", loss)
        return self.problem(scores, y, group, loss=loss)

    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, 0.4, momentum=0.5)
        return [sgd], [torch.optim.lr_scheduler.ExponentialLR(sgd, 0.9)]

    module = Scorer(step=step, optimizer=optimizer)
    assert_fair_and_useful(train(module, lagrangian=dr.Lagrangian(solver, every=4), max_epochs=12)[0])
    assert module.net.weight[0, 4].item() == pytest.approx(-0.2, abs=0.05)  # only their loss asks for this
    assert module.optimizers().param_groups[0]["lr"] == pytest.approx(0.4 * 0.9**12)


def test_manual_optimization():
    def step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.problem(self(batch[0]), *batch[1:]))
        self.optimizers().step()

    module = Scorer(step=step)
    module.automatic_optimization = False
    lagrangian, _ = train(module)
    assert_fair_and_useful(lagrangian)
    assert lagrangian.history[-1]["step"] == 48


def test_a_key_decides_in_place_of_the_features():
    ids = torch.arange(600) + 2**40
    module = Scorer(step=lambda self, b: self.problem(self(b[0]), b[1], b[2], key=b[3]))
    _, post = train(module, loader(X, Y, GROUP, ids), strategies=[dr.Hashing()])
    model = post.models["hashing"]
    p = model.explain(X, key=ids).probability
    torn = (p - 0.5).abs().argmin()
    assert 0.02 < p[torn] < 0.98
    copies = X[torn].expand(600, -1)
    assert model(copies, key=ids).float().mean() == pytest.approx(p[torn].item(), abs=0.07)
    nearby = copies + 1e-6 * torch.randn(600, 5)
    assert model(nearby, key=ids[:1].expand(600)).unique().numel() == 1


def _two_stages():
    return Net(None, body=nn.Linear(5, 4), head=nn.Linear(4, 1), scale=nn.Parameter(torch.ones(1)))


@pytest.mark.parametrize(
    ("net", "scores", "message"),
    [
        (lambda: nn.Sequential(mlp(), nn.Sigmoid()), lambda self, b: self(b[0]), "ends in a sigmoid"),
        (lambda: nn.Sequential(mlp(2), nn.Softmax(1)), lambda self, b: self(b[0]), "ends in a sigmoid"),
        (lambda: Net(lambda s, x: s.a(x).softmax(1)[:, 1], a=mlp(2)), lambda s, b: s(b[0]), "ends in a sigm"),
        (mlp, lambda self, b: self(b[0]).sigmoid(), "raw output"),
        (_two_stages, lambda self, b: self.net.head(self.net.body(b[0]).relu()), "raw output"),
        (_two_stages, lambda self, b: self.net.head(b[0][:, :4]) * self.net.scale, "raw output"),
        (lambda: Net(lambda self, b: self.a(b[0]), a=mlp()), lambda self, b: self(b), "needs y"),
        (lambda: Net(lambda s, x, w: s.a(x * w), a=mlp()), lambda s, b: s(b[0], torch.ones(5)), "first axis"),
        (lambda: Net(lambda s, x: (s.a(x),), a=mlp()), lambda self, b: self(b[0]), "one tensor"),
    ],
)
def test_what_would_be_misread_is_refused(net, scores, message):
    module = Scorer(net(), step=lambda self, batch: self.problem(scores(self, batch), *batch[1:]))
    with pytest.raises(dr.DerandError, match=message):
        train(module)


def test_a_sigmoid_inside_the_network_or_after_a_regression_is_fine():
    assert_fair_and_useful(train(Scorer(nn.Sequential(nn.Linear(5, 8), nn.Sigmoid(), nn.Linear(8, 1))))[0])
    target = X[:, 1].sigmoid()
    problem = dr.Problem(dr.gap(dr.share(0.5, 1)) <= SLACK)
    _, post = train(Scorer(nn.Sequential(mlp(), nn.Sigmoid()), problem), loader(X, target, GROUP))
    assert F.mse_loss(post.models["varbin"](X), target) < 0.3 * target.var()


def test_missing_parts_are_named():
    module = Scorer()
    del module.problem
    with pytest.raises(dr.DerandError, match="holds 0 problems"):
        train(module)
    with pytest.raises(dr.DerandError, match="never called the problem"):
        train(Scorer(step=lambda self, batch: self(batch[0]).sum()))
    with pytest.raises(dr.DerandError, match="column 'group'"):
        train(Scorer(), loader(X, Y))
    with pytest.raises(dr.DerandError, match=r"Add dr\.Lagrangian"):
        trainer(dr.Derandomize(), max_epochs=1).fit(Scorer(), loader())
    with pytest.warns(dr.DerandWarning, match="no effect until Lagrangian"):
        trainer(max_epochs=1).fit(Scorer(), loader())


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda self, x: self.a(F.dropout(x, 0.2)), "random in evaluation mode"),
        (lambda self, x: self.a(x - x.mean(0)), "other rows of its batch"),
    ],
)
def test_scores_that_depend_on_more_than_their_row_get_a_warning(run, message):
    with pytest.warns(dr.DerandWarning, match=message):
        train(Scorer(Net(run, a=mlp())), max_epochs=1)
    with pytest.warns(dr.DerandWarning, match=message):
        dr.Derandomize().fit([Net(run, a=mlp())], [1], X)


@pytest.mark.filterwarnings("error:.*in evaluation mode")
def test_dropout_batch_norm_and_changes_in_place_get_no_such_warning():
    net = Net(lambda s, x: s.a(x.mul_(2)), a=nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), mlp()))
    assert train(Scorer(net), max_epochs=1)[1].fit([net], [1], X.clone())


def test_a_step_that_returns_another_loss_is_told_so():
    def step(self, batch):
        self.problem(scores := self(batch[0]), *batch[1:])
        return (scores[:, 0] - batch[1]).square().mean()

    with pytest.warns(dr.DerandWarning, match="never descended"):
        train(Scorer(step=step), max_epochs=1)


@pytest.mark.filterwarnings("error:.*never descended")
def test_a_problem_made_in_setup_and_a_warm_up_on_another_loss():
    class Late(Scorer):
        def setup(self, stage):
            self.problem = dr.Problem(dr.demographic_parity(SLACK))

        def training_step(self, batch, _):
            loss = self.problem(scores := self(batch[0]), *batch[1:])
            return loss if self.current_epoch else (scores[:, 0] - batch[1]).square().mean()

    del (module := Late()).problem
    assert_fair_and_useful(train(module)[0])
