"""What the Helm chart renders and refuses, with no cluster."""

import json
import re

import pytest

from harness import ROOT
from harness.chart import CHART, rendered, template, yaml
from harness.selection import tomllib

pytestmark = pytest.mark.slow


def test_the_chart_has_the_programs_version(cli):
    version = cli("--version").stdout.split()[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


def test_the_documented_values_render():
    examples = re.findall("```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    values = [text for text in examples if text.startswith("# values.yaml")]
    assert values and all(rendered(yaml().safe_load(text)) for text in values)


def test_settings_of_every_type_reach_the_program(serve):
    settings = {
        "limits": {"steps": 2_000_000, "cpus": 1.5, "memory": "200 MiB"},
        "records": {"fsync_each": True},
        "network": {"allow_private": ["10.1.2.3", "10.2.0.0/16"]},
        "mounts": {"data": '/a "b" \\ <é>\n[c]'},
        "runs": {"a.b c": {"share": 2, "max_queued": 1_000_000}},
    }
    objects = rendered({"worker": {"settings": settings}})
    text = objects["ConfigMap", "rollfarm-worker"]["data"]["farm.toml"]
    assert tomllib.loads(text).items() >= settings.items()
    serve(text, args=["--no-worker"], env={"ROLLFARM_MOUNTS_DATA": "/usr"})


def test_secrets_and_a_claim_of_ones_own_replace_the_charts():
    objects = rendered(
        {
            "tokens": {"existingSecret": "my-tokens"},
            "tls": {"enabled": True, "existingSecret": "my-tls"},
            "records": {"existingClaim": "my-claim"},
            "serviceMonitor": {"enabled": True},
        }
    )
    assert not {kind for kind, _ in objects} & {"Secret", "PersistentVolumeClaim"}
    named = re.findall(r'"([\w-]+-(?:tokens|tls|claim|records))"', json.dumps([*objects.values()]))
    assert set(named) == {"my-tokens", "my-tls", "my-claim"}


def test_keda_is_given_the_same_targets_as_the_autoscaler():
    scaling = {"enabled": True, "queuedPerWorker": 5, "runningPerWorker": 7}
    hpa = rendered({"autoscaling": scaling})["HorizontalPodAutoscaler", "rollfarm-worker"]
    keda = {**scaling, "kind": "keda", "prometheusUrl": "http://prometheus:9090"}
    objects = rendered({"autoscaling": keda}, "--namespace=rl")
    assert "replicas" not in objects["Deployment", "rollfarm-worker"]["spec"]
    labels = '{namespace="rl",service="rollfarm"}'
    wanted = {
        f"max({it['metric']['name']}{labels})": it["target"]["averageValue"]
        for it in (metric["external"] for metric in hpa["spec"]["metrics"])
    }
    triggers = objects["ScaledObject", "rollfarm-worker"]["spec"]["triggers"]
    assert {it["metadata"]["query"]: it["metadata"]["threshold"] for it in triggers} == wanted


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"workers": {"replicas": 2}}, "workers"),
        ({"worker": {"runtimes": ["docker"]}}, "runtimes"),
        ({"clients": {"a/b": {}}}, '"a/b" cannot be a name'),
        ({"clients": {"metrics": {}}}, '"metrics" cannot be a name'),
        ({"clients": {"a": {"share": 0}}}, "share"),
        ({"farm": {"settings": {"farm": {"out": "/tmp"}}}}, "farm.out is set by the chart"),
        ({"worker": {"settings": {"worker": {"drain_timeout": "1s"}}}}, "is set by the chart"),
        ({"autoscaling": {"enabled": True, "kind": "keda"}}, "prometheusUrl is required"),
        ({"autoscaling": {"enabled": True, "minReplicas": 99}}, "above autoscaling.maxReplicas"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, cause):
    done = template(values)
    assert done.returncode != 0 and cause in done.stderr, done.stderr
