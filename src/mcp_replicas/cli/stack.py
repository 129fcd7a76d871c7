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
    type=click.Choice(["stateless", "sticky", "shared", "naive"], case_sensitive=False),
    help="Default: stateless.",
)
@click.option("--replicas", default=3, type=_REPLICAS)
@click.option("--port", default=8931, type=click.IntRange(1, 65535))
@click.option(
    "--runtime",
    type=click.Choice(["docker", "native"], case_sensitive=False),
    help="Default: the last one used here, or else Docker if it answers.",
)
@click.option("--ha", is_flag=True, help="Three Redis nodes under Sentinel.")
def up(app: str | None, profile: Any, runtime: Any, **options: Any) -> None:
    """Start the stack, or switch it over, for APP (path/server.py:mcp or module:mcp).

    Without APP, it is the server that is running here, or else the project's, or else the example counter.
    """
    from .. import kit
    from ..stack import docker
    from ..stack.deployment import Deployment, shell_settings
    from ..stack.project import Project
    from ..stack.stack import Stack, choose_runtime, exclusively, last_deployment

    folder = Path.cwd()
    with exclusively(folder):
        last = last_deployment(folder)
        runtime = choose_runtime(runtime, last)
        is_reachable = last and (last.runtime == "native" or runtime == "docker" or docker.engine_answers())
        before = Stack(last) if last and is_reachable else None
        if app is None and before and before.of("replica"):
            project = before.deployment.project
        else:
            project = Project.of(app or kit.default_app(folder), folder)
        options["compose_project"] = last.compose_project if last else ""
        deployment = Deployment(folder=folder, project=project, runtime=runtime, **options)
        Stack(deployment := deployment.refreshed(shell_settings(), profile)).up(before)
    server = "the example counter" if project.root == kit.SHIPPED / "services/counter" else project.app
    replicas = f"{deployment.replicas} replica{'s' * (deployment.replicas != 1)}"
    click.echo(f"Up at {deployment.url} ({deployment.profile}, {replicas} of {server}, {runtime})")


@click.command()
@click.option("--wipe", is_flag=True, help="Also delete the data and the secrets.")
def down(wipe: bool) -> None:
    """Stop the stack. Its data is kept."""
    from ..stack.deployment import state_folder
    from ..stack.stack import Stack, exclusively, last_deployment
    from ..stack.supervisor import Supervisor

    with exclusively(folder := Path.cwd()):
        if (deployment := last_deployment(folder)) is None:
            Supervisor(state_folder(folder)).shut_down()  # one whose stack.json is gone
            click.echo("No stack is up in this folder.")
            return
        Stack(deployment).down(wipe=wipe)
    if not wipe:
        click.echo("Down. No data was deleted.")
    else:
        click.echo("Down. The data is wiped." if deployment.has_own_redis else "Down. The outside Redis is untouched.")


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
    from .. import kit
    from ..stack import scaffold

    for name, is_new in scaffold.write(Path.cwd(), app):
        click.echo(f"wrote {name}" if is_new else f"kept  {name} (it exists)")
    if not kit.is_in(Path.cwd()):
        click.echo(f"The docker-compose.yml here is another one, so name the server: mcp-replicas up {app}")


COMMANDS = (up, down, status, logs, scale, rollout, init)
