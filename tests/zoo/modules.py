"""Modules as people write them, tiny but on the real packages. None of them knows of lightning_reg."""

import copy
from importlib import import_module
from unittest import mock

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.toys import L


def draws(seed):
    return torch.Generator().manual_seed(seed)


def split(rows, batch_size=8, **options):
    return DataLoader(rows[:32], batch_size, shuffle=True, **options), DataLoader(rows[32:], 8, **options)


def pairs(*tensors):
    return list(zip(*tensors, strict=True))


class LoraClassifier(L.LightningModule):
    """The base arrives in evaluation mode, and a checkpoint keeps only the adapters."""

    def __init__(self, width=16):
        import peft
        import transformers

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=50, num_labels=3, initializer_range=0.3, **sizes)
        with torch.random.fork_rng():
            torch.manual_seed(0)  # stands for the published weights
            base = transformers.BertForSequenceClassification(config).eval()
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1))
        self.strict_loading = False

    def training_step(self, batch, batch_idx):
        outputs = self.model(**batch)
        self.log("train_loss", outputs.loss)
        return outputs.loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)

    @staticmethod
    def data():
        import transformers

        ids = torch.randint(1, 50, (48, 6), generator=draws(0))
        rows = [{"input_ids": row, "attention_mask": row > 5, "labels": row[0] % 3} for row in ids]
        return split(rows, collate_fn=lambda rows: transformers.BatchEncoding(transformers.default_data_collator(rows)))


class CausalLanguageModel(L.LightningModule):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes)
        )

    def loss(self, batch):
        labels = batch["labels"]
        labels[labels == 0] = -100
        return self.model(input_ids=batch["input_ids"], labels=labels).loss

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)

    @staticmethod
    def data():
        ids = torch.randint(4, (48, 8), generator=draws(0)).cumsum(1) % 20
        return split([{"input_ids": row, "labels": row} for row in ids])


class Segmenter(L.LightningModule):
    """Its score is worked out at the end of the epoch."""

    monitor = "valid_dataset_iou"

    def __init__(self):
        import segmentation_models_pytorch as smp

        super().__init__()
        self.model = smp.Unet("tu-test_resnet", 3, None, decoder_channels=(8, 8, 8), classes=3)
        self.dice, self.counts = smp.losses.DiceLoss("multiclass", ignore_index=255), []

    def training_step(self, batch, batch_idx):
        logits, mask = self.model(batch["image"]), batch["mask"].long()
        assert mask.ndim == 3
        return self.dice(logits.contiguous(), mask) + F.cross_entropy(logits, mask, ignore_index=255)

    def validation_step(self, batch, batch_idx):
        import segmentation_models_pytorch as smp

        predicted = self.model(batch["image"]).argmax(1)
        self.counts.append(smp.metrics.get_stats(predicted, batch["mask"].long(), "multiclass", 255, num_classes=3))

    def on_validation_epoch_end(self):
        import segmentation_models_pytorch as smp

        self.log("valid_dataset_iou", smp.metrics.iou_score(*map(torch.cat, zip(*self.counts, strict=True)), "micro"))
        self.counts.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    @staticmethod
    def data():
        images = F.interpolate(torch.randn(48, 3, 2, 2, generator=draws(0)), 16)
        masks = images.argmax(1).to(torch.uint8)
        masks[:, 0] = 255
        return split([{"image": image, "mask": mask} for image, mask in pairs(images, masks)])


class MeasuredClassifier(L.LightningModule):
    """As in the project templates: torchmetrics in every step, and names with a slash."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 4.0]))
        accuracy, f1 = (kind("multiclass", num_classes=3) for kind in (torchmetrics.Accuracy, torchmetrics.F1Score))
        self.train_metrics = torchmetrics.MetricCollection({"acc": accuracy, "f1": f1}, prefix="train/")
        self.val_metrics = self.train_metrics.clone(prefix="val/")
        self.val_loss = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        self.log_dict(self.train_metrics(logits, y))
        return {"loss": self.criterion(logits, y), "labels": y}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        self.val_loss(self.criterion(logits, y))
        self.val_metrics.update(logits, y)
        self.log("val/loss", self.val_loss)
        self.log_dict(self.val_metrics)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}

    @staticmethod
    def data():
        x = torch.randn(48, 8, generator=draws(0))
        return split(pairs(x, (x[:, :3] + torch.randn(48, 3, generator=draws(1))).argmax(1)))


class Gan(L.LightningModule):
    """Two optimizers, of which the generator's steps on every other batch."""

    monitor = "val_fid"

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(), nn.Linear(16, 1))
        self.fixed_noise = torch.randn(64, 4, generator=draws(0))

    def judged(self, samples, truth):
        logits = self.critic(samples)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, truth))

    def descend(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        self.manual_backward(loss())
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def training_step(self, batch, batch_idx):
        (real,), (for_generator, for_critic) = batch, self.optimizers()
        noise = torch.randn(len(real), 4)
        self.descend(for_critic, lambda: self.judged(real, 1) + self.judged(self.generator(noise).detach(), 0))
        if batch_idx % 2:
            self.descend(for_generator, lambda: self.judged(self.generator(noise), 1))

    def validation_step(self, batch, batch_idx):
        self.log("val_fid", (self.generator(self.fixed_noise).mean(0) - batch[0].mean(0)).square().sum())

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 0.03, (0.5, 0.999)) for net in (self.generator, self.critic)]

    @staticmethod
    def data():
        return split(pairs(torch.randn(48, 2, generator=draws(0)) + 1))


class Diffusion(L.LightningModule):
    """It has no validation."""

    monitor = None

    def __init__(self):
        import diffusers

        super().__init__()
        blocks = {
            "down_block_types": ["DownBlock2D"] * 2,
            "up_block_types": ["UpBlock2D"] * 2,
            "block_out_channels": [8, 8],
        }
        self.unet = diffusers.UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=4, dropout=0.1, **blocks)
        self.scheduler = diffusers.DDPMScheduler(50)

    def training_step(self, batch, batch_idx):
        images = batch["images"]
        noise, times = torch.randn_like(images), torch.randint(50, (len(images),))
        return F.mse_loss(self.unet(self.scheduler.add_noise(images, noise, times), times).sample, noise)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)

    @staticmethod
    def data():
        return split([{"images": image} for image in torch.rand(48, 1, 8, 8, generator=draws(0))])[:1]


class MeanTeacher(L.LightningModule):
    """The teacher follows the student by hand, and is the one that is validated."""

    def __init__(self):
        import timm

        super().__init__()
        self.student = timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        with torch.no_grad():
            taught = self.teacher(images).softmax(1)
        logits = self.student(images + 0.1 * torch.randn_like(images))
        return F.cross_entropy(logits, labels) + F.kl_div(logits.log_softmax(1), taught, reduction="batchmean")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for own, other in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            own.data = 0.7 * own.data + 0.3 * other.data

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.teacher(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), 0.03)

    @staticmethod
    def data():
        images = torch.randn(48, 3, 8, 8, generator=draws(0))
        return split(pairs(images, images.mean((2, 3)).argmax(1)))


class Forecaster(L.LightningModule):
    """Its batches are nested, and its two losses differ."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.LSTM(1, 8, 2, batch_first=True, dropout=0.1), nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.encoder(x["past"][..., None])[0][:, -1]) + x["level"][:, None]

    def training_step(self, batch, batch_idx):
        x, (future, weight) = batch
        return (F.huber_loss(self(x), future, reduction="none") * weight[:, None]).mean()

    def validation_step(self, batch, batch_idx):
        x, (future, _) = batch
        self.log("val_loss", F.l1_loss(self(x), future), batch_size=len(future))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

    @staticmethod
    def data():
        windows = (torch.arange(60) / 2).sin().unfold(0, 13, 1)
        return split([({"past": row[:10], "level": row[9]}, (row[10:], torch.tensor(1.0))) for row in windows])


def geometric():
    """PyTorch Geometric 2.8 calls `torch.jit.script` when it is imported, which torch 2.16 no longer has."""
    with mock.patch("torch.jit.script", lambda thing: thing, create=True):
        return import_module("torch_geometric")


class NodeClassifier(L.LightningModule):
    """One graph is both splits, told apart by masks."""

    def __init__(self):
        super().__init__()
        layers = geometric().nn
        self.first, self.second = layers.GCNConv(6, 16, cached=True), layers.GATConv(16, 3, dropout=0.2)

    def forward(self, graph):
        hidden = self.first(graph.x, graph.edge_index).relu()
        return self.second(hidden, graph.edge_index).log_softmax(1)

    def training_step(self, graph, batch_idx):
        return F.nll_loss(self(graph)[graph.train_mask], graph.y[graph.train_mask])

    def validation_step(self, graph, batch_idx):
        self.log("val_loss", F.nll_loss(self(graph)[~graph.train_mask], graph.y[~graph.train_mask]), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    @staticmethod
    def data():
        data, loader = geometric().data, geometric().loader
        x, edges = torch.randn(40, 6, generator=draws(0)), torch.randint(40, (2, 30), generator=draws(1))
        graph = data.Data(x, edges, y=x[:, :3].argmax(1), train_mask=torch.arange(40) < 20)
        return loader.DataLoader([graph]), loader.DataLoader([graph])


ZOO = [
    LoraClassifier,
    CausalLanguageModel,
    Segmenter,
    MeasuredClassifier,
    Gan,
    Diffusion,
    MeanTeacher,
    Forecaster,
    NodeClassifier,
]
