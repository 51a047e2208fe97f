# `mkdocs serve` shows the manual. The reference is made from the pelton that is installed.
site_name: Pelton
site_description: A small, fast deep-learning runtime for ordinary machines
use_directory_urls: false

theme:
  name: readthedocs
  hljs_languages: [rust]
  navigation_depth: 2
extra_css: [tables.css]

markdown_extensions:
  - attr_list
  - toc: { permalink: true }

hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository.py
exclude_docs: /hooks/
not_in_nav: /repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Quick start: index.md
  - Coming from:
      - PyTorch: from-pytorch.md
      - torch.compile: torch-compile.md
      - JAX: from-jax.md
      - ONNX Runtime: from-onnxruntime.md
      - onnxruntime.training: onnx-training.md
  - Concepts:
      - tensors.md
      - training.md
      - data.md
      - distributions.md
      - execution.md
      - jit.md
      - onnx.md
      - language-models.md
      - quantizing.md
      - sparse.md
      - exchange.md
      - array-api.md
      - devices.md
      - parallel.md
      - distributed.md
      - debugging.md
      - reliability.md
  - Details:
      - onnx-operators.md
      - gpu.md
      - performance.md
  - Extending:
      - plugins.md
      - architecture.md
      - Contributing: repository/CONTRIBUTING.md
      - Changelog: repository/CHANGELOG.md
