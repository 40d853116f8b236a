"""Trains on a finished corpus: ray job submit --working-dir . -- python jobs/train.py CONFIG [KEY=VALUE...]"""

import sys

from orchestrator.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["run", "--stored-corpus", "--until=export"]
    main()
