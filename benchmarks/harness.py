"""What the benchmarks that train share: the choice of device, and a Trainer that stays silent."""

import argparse

import lightning as L


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def silent_trainer(device: str = "cpu", **options) -> L.Trainer:
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator=device, devices=1, num_sanity_val_steps=0, **silent | options)
