#!/usr/bin/env bash
# Installs the libraries that tests/integrations compares against: tests/peers.sh [PYTHON]
set -euo pipefail
python=${1:-python}
pip=("$python" -m pip install --quiet --disable-pip-version-check)

# Pinning what is installed makes pip fail where it would otherwise replace it.
read -ra kept < <("$python" -c '
from importlib.metadata import version
print(*(name + "==" + version(name) for name in ("torch", "transformers")))')
"${pip[@]}" "${kept[@]}" trl==1.20.0 peft==0.22.0 torchrl==0.15.0

# These need CUDA and another transformers, so they go bare into a folder that only their tests see.
apart=$("$python" -c 'import sys; print(sys.prefix)')/fastrl-peers
"${pip[@]}" --no-deps --upgrade --no-compile --target "$apart" \
    verl==0.9.1 openrlhf==0.11.2 \
    omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 codetiming orjson pylatexenc

# The oldest release of TRL that the drop-ins accept without a check.
"${pip[@]}" --no-deps --upgrade --target "$apart/oldest-trl" trl==1.9.0

# Bare too, as gem-llm pins another math-verify parser and refuses Python above 3.12.0. Its word games, which
# download their words, are not tested. Three come as source: no isolation and no optimiser save time.
CFLAGS="-O0 -g0" "${pip[@]}" --no-deps --no-compile --no-build-isolation --ignore-requires-python \
    gem-llm==0.1.0 reasoning-gym==0.1.23 msgspec \
    arckit==0.1.0 bfi==1.0.4 cellpylib==2.4.0 drawsvg magiccube==0.3.0 pycosat==0.6.6 pyfiglet==1.0.2 \
    pylatexenc pytz six tabulate==0.9.0 zss
