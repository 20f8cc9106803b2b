# `make docs` copies the pages to build/pages, where their links work as they do in the repository.
site_name: ddpm_hf
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - toc: {permalink: true}
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/live_docstrings.py]
            inherited_members: false
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
nav:
  - Home: README.md
  - Start:
      - docs/tutorial.md
      - docs/how-to.md
      - docs/choosing.md
      - docs/troubleshooting.md
  - Train:
      - docs/data.md
      - docs/pictures.md
      - docs/training.md
      - docs/pairs.md
      - docs/own-networks.md
  - Use:
      - docs/sampling.md
      - docs/restoration.md
      - docs/codec.md
  - Measure and share:
      - docs/likelihood.md
      - docs/evaluation.md
      - docs/publishing.md
  - The paper:
      - docs/equations.md
      - docs/ablation.md
  - API:
      - docs/api/README.md
      - docs/api/jobs.md
      - docs/api/pipeline.md
      - docs/api/pieces.md
      - docs/api/results.md
  - Reference:
      - docs/glossary.md
      - docs/files.md
      - docs/performance.md
      - docs/codec-format.md
      - docs/development.md
      - CHANGELOG.md
