site_name: mploader
site_description: A multiprocess data loader for GPU training loops, with the same bytes at any worker count
site_dir: build/site

nav:
  - Start:
      - index.md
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
      - gpus.md
      - training.md
      - checkpoints.md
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
  - About:
      - performance.md
      - tested.md
      - versions.md
      - architecture.md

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
    - navigation.sections

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
