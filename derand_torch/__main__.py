import sys

from derand_torch.app.cli import main

if __name__ == "__main__":
    sys.exit(main())
