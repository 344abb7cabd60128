repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: test
        name: the whole suite
        entry: make test
        language: system
        pass_filenames: false
        stages: [pre-push]
