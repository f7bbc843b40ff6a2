"""From config files and flags to the plan of a run.

- `config_file` parses a YAML or JSON file.
- `arguments` lays the files and flags over one another, in a `merge.MergedConfig`. `accelerate` and `deepspeed`
  translate those tools' files, with the help of `importer`.
- `schema` has the keys, and `fields` validates them.
- `plan` works out the mesh and the batch for a number of ranks.
"""
