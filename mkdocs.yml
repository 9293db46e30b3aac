site_name: conceptlens
site_description: Find out which concepts a neural network uses.
site_dir: build/site
use_directory_urls: false # The built site then opens from disk.
validation:
  anchors: warn
  omitted_files: warn

nav:
  - Start: index.md
  - Tutorials:
      - tutorials/explain.md
      - tutorials/audit.md
      - tutorials/tcav.md
      - tutorials/study.md
  - Methods:
      - explain.md
      - many.md
      - language.md
      - dividends.md
      - audit.md
      - tcav.md
      - importance.md
      - interplay.md
      - causal.md
      - discovery.md
      - study.md
      - training.md
      - plans.md
  - Reference:
      - models.md
      - inputs.md
      - results.md
      - limits.md
      - api.md
      - commands.md
  - Evidence:
      - experiments.md
      - performance.md
      - papers.md
  - contributing.md

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
