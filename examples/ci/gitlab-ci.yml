# .gitlab-ci.yml. It expects octomind.py, scripts/ and examples/fix-in-ci.sh in the repository,
# and ANTHROPIC_API_KEY among the project's masked variables.
variables:
  GIT_DEPTH: "0"
  OCTOMIND_MODEL: anthropic:claude-opus-5-6

default:
  image: python:3.13

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

review:
  script:
    - python3 scripts/review.py --fail-on high > /tmp/findings.json || status=$?
    - python3 scripts/convert_findings.py gitlab < /tmp/findings.json > code-quality.json
    - exit "${status:-0}"
  artifacts:
    when: always
    reports:
      codequality: code-quality.json

test:
  script:
    - pip install pytest
    - pytest || { examples/fix-in-ci.sh pytest > fix.patch; exit 1; }
  artifacts:
    when: on_failure
    paths: [fix.patch]
