"""The experiments behind the recipes. `python -m bench.recipes.NAME` runs one and draws its figure."""
