# .pre-commit-config.yaml. The model fixes what ruff finds in the staged files.
# Look at its changes, stage them, and commit again.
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
