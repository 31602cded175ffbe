import sys

from lightning_reg.cli import main

if __name__ == "__main__":
    sys.exit(main())
