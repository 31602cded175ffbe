"""Our module and data under your Trainer: python own_trainer.py [FOLDER]"""

import sys

import lightning as L

import lightning_reg as reg
from lightning_reg import augment

if __name__ == "__main__":
    L.seed_everything(0)
    transform = [augment.RandomCrop(16, padding=1), augment.RandAugment(num_ops=1)]
    data = reg.ImageDataModule(sys.argv[1] if sys.argv[1:] else "digits", image_size=16, transform=transform)
    module = reg.LitClassifier("small_net", data.num_classes, model_args=data.model_args, lr=1e-2, weight_decay=0.1)
    trainer = L.Trainer(max_epochs=5, callbacks=reg.recommended(), logger=False)
    trainer.fit(module, data)
    trainer.test(module, data)
