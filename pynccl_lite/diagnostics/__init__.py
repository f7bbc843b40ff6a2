"""Finding out why a job does not work: `doctor` looks at a machine, and `explain` at logs."""
