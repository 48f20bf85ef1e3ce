# .pre-commit-config.yaml. What ruff finds in the staged files, the model mends. Look at that, stage it, and commit again.
exclude: ^octomind\.py$
repos:
  - repo: local
    hooks:
      - id: mend-lint
        name: mend what ruff finds
        entry: python3 octomind.py fix --allow edit "ruff check" --
        language: system
        types: [python]
        require_serial: true
