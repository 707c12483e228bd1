site_name: mploader
site_description: A multiprocess data loader for GPU training loops, with the same bytes at any worker count
site_dir: build/site

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - Kinds of data:
      - text.md
      - images.md
      - video.md
      - speech.md
      - tables.md
      - parquet.md
      - csv.md
      - shards.md
      - array-stores.md
      - hub.md
  - Building a pipeline:
      - datasets.md
      - sources.md
      - remote.md
      - splitting.md
      - mixtures.md
      - batches-by-size.md
      - storing.md
      - determinism.md
  - Running a job:
      - loader.md
      - workers.md
      - gpus.md
      - training.md
      - checkpoints.md
      - changing-a-run.md
      - hosts.md
      - ray.md
      - sharing.md
  - Finding problems:
      - failures.md
      - profiling.md
      - loss-spikes.md
      - cli.md
  - Other frameworks:
      - pytorch.md
      - trainers.md
      - torchtitan.md
      - tfdata.md
  - API reference:
      - Overview: reference/index.md
      - reference/dataset.md
      - reference/sources.md
      - reference/transformations.md
      - reference/loader.md
      - reference/helpers.md
      - reference/errors.md
      - reference/text.md
      - reference/vision.md
      - reference/video.md
      - reference/audio.md
      - reference/torch.md
      - reference/hf.md
      - reference/torchtitan.md
  - About:
      - performance.md
      - performance-engine.md
      - tested.md
      - versions.md
  - Internals:
      - architecture.md
      - architecture-planning.md
      - architecture-data.md
      - architecture-states.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Otherwise each page would fetch fonts from Google.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer

extra_css: [site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            heading_level: 3
            line_length: 100
            members: false  # The pages name each member, in the order that suits a reader.
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
