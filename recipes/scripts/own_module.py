"""Our callbacks on a plain LightningModule: python own_module.py"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_reg as reg


class Perceptron(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

    def training_step(self, batch):
        x, y = batch
        return F.cross_entropy(self.net(x), y)  # y arrives smoothed

    def validation_step(self, batch):
        x, y = batch
        logits = self.net(x)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_acc": (logits.argmax(1) == y).float().mean()})

    def configure_optimizers(self):
        return torch.optim.AdamW(reg.decay_groups(self, weight_decay=0.1), lr=3e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    x, y = load_digits(return_X_y=True)
    train, val = random_split(TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y)), [0.8, 0.2])
    module = Perceptron()
    trainer = L.Trainer(max_epochs=20, callbacks=reg.recommended(num_classes=10), logger=False)
    trainer.fit(module, DataLoader(train, 64, shuffle=True), DataLoader(val, 256))
    trainer.validate(module, DataLoader(val, 256))  # the module now holds the best weights
