"""Drop-ins for TRL, verl, OpenRLHF and TorchRL, one module each. docs/integrations.md is the manual."""
