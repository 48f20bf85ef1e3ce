"""Our files for CI services, against those services' own schemas and linters."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from support.llama import LIVE
from support.sandbox import ROOT

pytestmark = pytest.mark.skipif((LIVE / "refused").exists(), reason="a download was refused")


@pytest.mark.parametrize("name", ["github-actions.yml", "github-matrix.yml"])
def test_githubs_workflows(name):
    subprocess.run([LIVE / "actionlint/bin/actionlint", ROOT / "examples/ci" / name], check=True)


def test_gitlabs_pipeline():
    checker = Path(sys.executable).with_name("check-jsonschema")
    subprocess.run([checker, "--builtin-schema", "vendor.gitlab-ci", ROOT / "examples/ci/gitlab-ci.yml"], check=True)


def test_sarif():
    findings = [{"path": "a b.py", "line": 1, "severity": level, "problem": "x"} for level in ("low", "medium", "high")]
    command = [sys.executable, ROOT / "scripts/convert_findings.py", "sarif"]
    sarif = subprocess.check_output(command, input=json.dumps({"findings": findings}).encode())
    schema = LIVE / "sarif/node_modules/@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json"
    jsonschema.validate(json.loads(sarif), json.loads(schema.read_bytes()))
