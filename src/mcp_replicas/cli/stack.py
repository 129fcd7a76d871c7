"""The commands that manage the current folder's stack."""

import json
from pathlib import Path
from typing import Any

import click

_REPLICAS = click.IntRange(1, 100)


@click.command()
@click.argument("app", required=False)
@click.option(
    "--profile",
    default="stateless",
    type=click.Choice(["stateless", "sticky", "shared", "naive"], case_sensitive=False),
)
@click.option("--replicas", default=3, type=_REPLICAS)
@click.option("--port", default=8931, type=click.IntRange(1, 65535))
@click.option(
    "--runtime",
    type=click.Choice(["docker", "native"], case_sensitive=False),
    help="Default: the last one used here, or else Docker if it answers.",
)
@click.option("--ha", is_flag=True, help="Three Redis nodes under Sentinel.")
def up(app: str | None, runtime: Any, **options: Any) -> None:
    """Start the stack, or switch it over, for APP (path/server.py:mcp or module:mcp; default: the counter)."""
    from .. import kit
    from ..stack import docker
    from ..stack.deployment import Deployment, shell_settings
    from ..stack.project import Project
    from ..stack.stack import Stack, choose_runtime, exclusively

    folder = Path.cwd()
    project = Project.of(app or kit.default_app(folder), folder)
    with exclusively(folder):
        before = Deployment.load(folder)
        runtime = choose_runtime(runtime, before)
        if before and before.runtime == "docker" != runtime and not docker.engine_answers():
            before = None
        deployment = Deployment(folder=folder, project=project, runtime=runtime, **options).refreshed(shell_settings())
        Stack(deployment).up(Stack(before) if before else None)
    replicas = f"{deployment.replicas} replica{'s' * (deployment.replicas != 1)}"
    click.echo(f"Up at {deployment.url} ({deployment.profile}, {replicas} of {project.app}, {runtime})")


@click.command()
@click.option("--wipe", is_flag=True, help="Also delete the data and the secrets.")
def down(wipe: bool) -> None:
    """Stop the stack. Its data is kept."""
    from ..stack.deployment import Deployment
    from ..stack.stack import Stack, exclusively

    if Deployment.load(Path.cwd()) is None:
        click.echo("No stack was started in this folder.")
        return
    with exclusively(Path.cwd()):
        deployment = Deployment.load(Path.cwd())
        assert deployment is not None
        Stack(deployment).down(wipe=wipe)
    click.echo("Down. The data is wiped." if wipe else "Down. The data is kept.")


@click.command()
@click.option("--json", "as_json", is_flag=True)
def status(as_json: bool) -> None:
    """Show each process's health, and each replica's load."""
    from ..stack.stack import Stack
    from ..stack.status import as_text, describe

    description = describe(Stack.running(Path.cwd()))
    click.echo(json.dumps(description, indent=2) if as_json else as_text(description))


@click.command()
@click.option("--follow", "-f", is_flag=True)
def logs(follow: bool) -> None:
    """Show the logs."""
    from ..stack.stack import Stack

    Stack.running(Path.cwd()).runtime.show_logs(follow=follow)


@click.command()
@click.argument("replicas", type=_REPLICAS)
def scale(replicas: int) -> None:
    """Change the number of replicas."""
    from ..stack.stack import Stack, exclusively

    with exclusively(Path.cwd()):
        Stack.running(Path.cwd()).scale(replicas)
    click.echo(f"Scaled to {replicas}.")


@click.command()
def rollout() -> None:
    """Replace each replica with the current code and settings, one at a time."""
    from ..stack.stack import Stack, exclusively

    with exclusively(Path.cwd()):
        Stack.running(Path.cwd()).rollout()
    click.echo("Rolled out.")


@click.command()
@click.argument("app", default="server.py:mcp")
def init(app: str) -> None:
    """Write the compose file, nginx config, Dockerfile and Makefile for APP here. Overwrites nothing."""
    from ..stack import scaffold

    for name, is_new in scaffold.write(Path.cwd(), app):
        click.echo(f"wrote {name}" if is_new else f"kept  {name} (it exists)")


COMMANDS = (up, down, status, logs, scale, rollout, init)
