site_name: fastrl
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: hooks.py
hooks: [docs/hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # it would come from another site; Pygments colours the code instead
extra_css: [pygments.css, style.css]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - concepts.md
  - from-trl.md
  - troubleshooting.md
  - compatibility.md
  - How to:
      - how-to/data.md
      - how-to/rewards.md
      - how-to/algorithms.md
      - how-to/environments.md
      - how-to/agents.md
      - how-to/preferences.md
      - how-to/own-loop.md
      - how-to/engine.md
      - how-to/evaluate.md
      - how-to/long-runs.md
      - how-to/scale.md
      - how-to/tasks.md
      - how-to/add-a-family.md
  - Results:
      - recipes.md
      - performance.md
      - gpu.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/data.md
      - reference/chat-templates.md
      - reference/rewards.md
      - reference/algorithms.md
      - reference/environments.md
      - reference/endpoint.md
      - reference/drop-ins.md
      - reference/metrics.md
      - reference/run-folder.md
      - reference/memory.md
      - reference/limits.md
  - Python API:
      - reference/api/engine.md
      - reference/api/learner.md
      - reference/api/train.md
      - reference/api/algorithms.md
      - reference/api/rollout.md
      - reference/api/envs.md
      - reference/api/tools.md
      - reference/api/rewards.md
      - reference/api/ops.md
      - reference/api/serve.md
      - reference/api/integrations.md
  - Project:
      - upgrading.md
      - contributing.md
