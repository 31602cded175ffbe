"""`recommended` on a plain LightningModule, against no regulariser, on a short and a long run.

The data is that of a recipe, with no augmentation. With --choose, the candidates for the stack are compared instead:
half of the validation split stops the runs, the other half scores them, and the test split is not read.
"""

import statistics

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_reg as reg
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.timing import markdown_table
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.studies.ablate import paired_effect
from lightning_reg.studies.trial import quiet

SHIPPED = {"`recommended(K)`": reg.recommended, "`recommended()`": lambda classes: reg.recommended()}
CANDIDATES = {
    "EMA": lambda classes: [reg.EMA()],
    "Early stopping": lambda classes: [reg.EarlyStopping(patience=10)],
    **SHIPPED,
    "`recommended(K)` on `val_acc`": lambda classes: reg.recommended(classes, monitor="val_acc"),
    "`recommended(K)` and `Mix`": lambda classes: [*reg.recommended(classes), reg.Mix(classes)],
}


def ordinary_net(example, classes, vocabulary):
    if vocabulary:
        return nn.Sequential(nn.EmbeddingBag(vocabulary, 64, padding_idx=0), nn.Linear(64, classes))
    layers = [nn.Flatten()]
    if example.ndim == 3:
        blocks = ([nn.LazyConv2d(width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()] for width in (16, 32))
        layers = [layer for block in blocks for layer in block] + layers
    net = nn.Sequential(*layers, nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, classes))
    net.eval()(example[None])
    return net.train()


class Plain(L.LightningModule):
    def __init__(self, net, rate):
        super().__init__()
        self.net, self.rate = net, rate

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate, fused=True)


def as_tensors(data, split):
    data.batch_size = len(data.splits[split])
    x, y = next(iter(data.loader(split, alone=True)))
    return TensorDataset(x.contiguous(), y)


def accuracy(callbacks, data, splits, epochs, seed, device):
    train, val, scored = splits
    L.seed_everything(seed, verbose=False)
    vocabulary = data.model_args.get("vocab_size")
    module = Plain(ordinary_net(train[0][0], data.num_classes, vocabulary), 1e-2 if vocabulary else 1e-3)
    with quiet():
        trainer = silent_trainer(device, max_epochs=epochs, callbacks=callbacks)
        trainer.fit(module, DataLoader(train, 64, shuffle=True), DataLoader(val, 512))
        return trainer.validate(module, DataLoader(scored, 512), verbose=False)[0]["val_acc"]


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--choose", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, nargs="+", default=[2, 30])
    options = parser.parse_args()
    data = build(load_recipe(options.recipe, [*options.overrides, "regularize=null"])).data
    train, val = as_tensors(data, "train"), as_tensors(data, "val")
    splits = (train, *random_split(val, [0.5, 0.5])) if options.choose else (train, val, as_tensors(data, "test"))
    stacks = CANDIDATES if options.choose else SHIPPED
    if "vocab_size" in data.model_args:  # token ids cannot be blended
        stacks = {name: stack for name, stack in stacks.items() if "Mix" not in name}
    rows = []
    for epochs in options.epochs:
        bare, *others = (
            [accuracy(stack(data.num_classes), data, splits, epochs, s, options.device) for s in range(options.seeds)]
            for stack in (lambda classes: [], *stacks.values())
        )
        effects = (paired_effect(own, bare, 1 / len(splits[2])) for own in others)
        cells = [f"{100 * effect:+.1f} ±{100 * margin:.1f}" for effect, margin in effects]
        rows.append([str(epochs), f"{statistics.fmean(bare):.1%}", *cells])
    print(markdown_table(["Epochs", "No regulariser", *stacks], rows))
