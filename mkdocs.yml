site_name: logitsieve
site_description: An exact, fast and reproducible sampler for language models
use_directory_urls: false  # So that the pages also work when opened as files.
watch: [examples, src]

nav:
  - Start:
      - Home: index.md
      - installing.md
      - sampling.md
      - choosing.md
      - models.md
  - Guides:
      - reasoning.md
      - chat.md
      - server.md
      - integrations.md
      - explain.md
      - playground.md
      - comparing.md
      - settings.md
      - probe.md
      - greedy.md
      - training.md
      - speculation.md
      - gpu.md
      - examples.md  # scripts/site_hooks.py makes this page from examples/.
  - Reference:
      - stages.md
      - engines.md
      - stream.md
      - speed.md
      - API:
          - Overview: api/index.md
          - api/sampling.md
          - api/generation.md
          - api/chains.md
          - api/stages.md
          - api/explain.md
          - api/settings.md
          - api/probe.md
          - api/adapters.md
          - api/classic.md
  - Contributing:
      - architecture.md
      - developing.md

# `mkdocs build --strict` fails on a warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  icon:
    logo: material/filter-variant
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [scripts/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # Read the source, since the adapters import their engines.
            extensions: [scripts/site_api.py]
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
