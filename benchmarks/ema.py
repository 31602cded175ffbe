"""One EMA update on one core or a GPU, beside the peers and one `lerp_` over a flat buffer."""

import timm
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3

import lightning_reg as reg
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.timing import compare, markdown_table, ratio


def measure(name: str, device: str) -> list[str]:
    module = reg.LitClassifier(timm.create_model(name), 1000).to(device)
    ema, theirs, timms = reg.EMA(), EMAWeightAveraging(), ModelEmaV3(module.model)
    trainer = silent_trainer(device, callbacks=[ema])
    for callback in (ema, theirs):
        callback.setup(trainer, module, "fit")
    trainer.optimizers = [torch.optim.SGD(module.parameters())]
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight)
    ema.keeper.owner.follow_all()
    flat = torch.cat([value.flatten() for part in ema.parts for value in part.weights.values()])
    other = flat.clone()
    calls = {
        "ours": lambda: ema.after_update({0: 1.0}),
        "floor": lambda: flat.lerp_(other, 0.001),
        "timm": lambda: timms.update(module.model),
        "Lightning": lambda: theirs._average_model.update_parameters(module),
    }
    times = compare(calls, repeats=11, min_seconds=0.15)
    ours = times["ours"]
    peers = [f"{ratio(times[peer], ours):.1f}×" for peer in ("timm", "Lightning")]
    return [name, f"{ours.median * 1e3:.2f} ±{ours.spread:.0%}", f"{ratio(ours, times['floor']):.2f}×", *peers]


if __name__ == "__main__":
    device = parser_for(__doc__).parse_args().device
    torch.set_num_threads(1)
    header = ["Model", "ms", "Time against a flat `lerp_`", "Speed against timm", "Speed against Lightning"]
    models = ("resnet50", "mobilenetv3_small_100", "vit_small_patch16_224")
    print(markdown_table(header, [measure(name, device) for name in models]))
