# `make site` builds this. Paths are those of the repository: see scripts/site_files.py.
site_name: attention-dispatch
site_dir: build/site
use_directory_urls: false # So that the pages also open from a folder, with no server.
hooks: [scripts/site_files.py]
extra_css: [css/manual.css] # The hook writes it.

nav:
  - Overview: README.md
  - Using it:
      - docs/start.md
      - docs/troubleshooting.md
      - docs/commands.md
      - docs/providers.md
      - docs/masks.md
      - docs/models.md
      - docs/drop-ins.md
      - docs/migrating.md
      - docs/training.md
      - docs/tuning.md
      - docs/fp8.md
      - docs/sparse.md
      - docs/context-parallelism.md
      - docs/linear-attention.md
  - docs/benchmarks.md
  - docs/api.md
  - Extending it:
      - docs/writing-a-provider.md
      - docs/architecture.md
      - CONTRIBUTING.md
  - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site. Pygments colours the code instead.

markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^(tensors|prefixes|has_alibi|is_deterministic)$"] # Internal members.
            docstring_section_style: list
