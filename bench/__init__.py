"""The speed targets and the report. The cases themselves are in fastrl.bench."""
