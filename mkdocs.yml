site_name: feltdb_async
site_description: An async-first embedded database for Python
# So that links work when site/ is opened from disk.
use_directory_urls: false
extra_css: [style.css]

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # The reference's last section lists the names that are left out.
            filters: ["!^_", "!^(find_violation|clone)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            signature_crossrefs: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Data:
      - opening.md
      - records.md
      - transactions.md
      - queries.md
      - models.md
      - contracts.md
      - content.md
  - Applications:
      - Web handlers and trio: web.md
      - Live updates: feed.md
      - queues.md
      - agents.md
      - sync.md
      - testing.md
  - Operations:
      - maintenance.md
      - moving-data.md
      - server.md
      - postgres.md
      - cli.md
  - Reference:
      - reference.md
      - errors.md
      - guarantees.md
      - performance.md
      - comparison.md
      - architecture.md
      - write-a-backend.md
      - write-an-async-backend.md
  - Formats:
      - formats/engine.md
      - formats/file.md
      - formats/sqlite.md
      - formats/postgres.md
      - formats/dump.md
      - formats/http.md
      - formats/sync.md
