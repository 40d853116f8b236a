"""Runs a study: ray job submit --working-dir . -- python jobs/sweep.py STUDY [KEY=VALUE...]"""

import sys

from orchestrator.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["sweep"]
    main()
