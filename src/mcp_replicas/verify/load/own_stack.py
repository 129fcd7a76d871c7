"""Aims a load test at the current folder's stack."""

from dataclasses import replace
from typing import Any

from ...deploy.stack import Stack
from .run import Plan


def plan_for(stack: Stack, **options: Any) -> Plan:
    deployment, settings = stack.deployment, stack.deployment.settings
    replicas = tuple(replica.name for replica in stack.of("replica"))
    plan = Plan(deployment.url, replicas=replicas, profile=deployment.profile, **options)
    token = {"Authorization": f"Bearer {settings.tokens[0].get_secret_value()}"} if settings.tokens else {}
    certificate = deployment.folder / settings.tls_cert if settings.tls_cert else None
    return replace(plan, headers={**token, **plan.headers}, ca_file=plan.ca_file or certificate)
