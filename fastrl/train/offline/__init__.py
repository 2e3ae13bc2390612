"""Training on a file, with no sampling: `sft`, `reward` and `dpo`. docs/preferences.md is the manual."""
