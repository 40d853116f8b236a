"""The contract between the pipeline and the packages that do the work: a step, its job and its stored result."""
