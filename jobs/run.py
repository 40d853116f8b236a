"""Runs a whole config: ray job submit --working-dir . -- python jobs/run.py CONFIG [KEY=VALUE...]"""

import sys

from orchestrator.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["run"]
    main()
