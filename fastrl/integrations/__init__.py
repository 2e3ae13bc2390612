"""Drop-ins for TRL, verl, OpenRLHF and TorchRL, one module each."""
