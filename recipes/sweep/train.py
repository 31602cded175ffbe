"""What `wandb agent` starts for each run of sweep.yaml, as in `python train.py --optimizer.lr=0.01`."""

import sys

from lightning_reg.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", "digits", *sys.argv[1:]]))  # or the path of your own recipe
