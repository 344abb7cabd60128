site_name: attnloom
site_description: Fused, programmable, block-sparse attention
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
validation:
  anchors: warn
nav:
  - index.md
  - Using it:
      - variants.md
      - gallery.md
      - sparse.md
      - inspecting.md
      - pretrained.md
      - forward_mode.md
      - pytorch.md
      - jax.md
      - decoding.md
      - invariance.md
      - sharding.md
      - models.md
      - migrating.md
  - Reference:
      - performance.md
      - support.md
      - api.md
  - Inside:
      - architecture.md
      - cpu.md
      - gpu.md
      - hopper.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
