"""`cachebill proxy`."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path

import click

from cachebill.cli.output import rates_option
from cachebill.optimizer.plan import load_plan
from cachebill.proxy.addresses import Upstream, build_child_environment, get_listener_url, is_loopback, open_listener
from cachebill.proxy.keep_alive import DEFAULT_BUDGET_USD
from cachebill.proxy.plans import list_plan_warnings
from cachebill.proxy.process import run_command, run_until_signal
from cachebill.proxy.server import ProxyServer, ProxySettings
from cachebill.proxy.standby import start_standby

_GC_THRESHOLD = 2_000
"""Python's default. The other commands raise it, but a server has to free the bodies that cycles refer to."""


def _parse_budget(context: click.Context, parameter: click.Parameter, text: str | None) -> Decimal | None:
    if text is None:
        return None
    try:
        if (budget := Decimal(text.removeprefix("$"))).is_finite() and budget >= 0:
            return budget
    except ArithmeticError:
        pass
    raise click.BadParameter(f"expected an amount in US dollars, such as 2.50, but got {text!r}.")


@click.command("proxy", context_settings={"allow_interspersed_args": False})
@click.option("--upstream", required=True, metavar="URL", help="The provider, such as https://api.anthropic.com.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The port. Default: a free one.")
@click.option("--record", metavar="FILE", help="Append each call to this recording, without its text.")
@click.option("--optimize", is_flag=True, help="Place breakpoints, choose TTLs and keep the prefix stable.")
@click.option(
    "--merge-cache-keys",
    is_flag=True,
    help="With --optimize, replace single-use prompt_cache_key values. Omit it if they separate tenants.",
)
@click.option("--plan", type=click.Path(path_type=Path), metavar="FILE", help="Follow a plan from `optimize`.")
@click.option("--keep-alive", is_flag=True, help="Send pings that keep idle prefixes cached. They are billed.")
@click.option(
    "--keep-alive-budget",
    callback=_parse_budget,
    metavar="USD",
    help=f"The most that pings may cost in one run. Default: {DEFAULT_BUDGET_USD}.",
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Accept this name in the Host header. Repeatable.")
@click.option(
    "--max-body-mb",
    type=click.IntRange(1),
    default=64,
    metavar="N",
    help="Refuse a larger request body. Default: 64.",
)
@rates_option
@click.argument("child_command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def command(
    upstream: str,
    port: int,
    record: str | None,
    optimize: bool,
    merge_cache_keys: bool,
    plan: Path | None,
    keep_alive: bool,
    keep_alive_budget: Decimal | None,
    host: str,
    allow_host: tuple[str, ...],
    max_body_mb: int,
    rates: str | None,
    child_command: tuple[str, ...],
) -> None:
    """Forward an app's calls to a provider, in any language: record them, and optionally optimize their caching.

    With a COMMAND, it sets the SDKs' base URL variables, runs until the command exits, and returns its exit code.
    Without one, it prints its address and runs until it is interrupted.
    """
    if record is not None and record[:2] in ("", "-", "--"):
        raise click.UsageError(f"--record needs a file name, but got {record!r}.")
    if keep_alive_budget is not None and not keep_alive:
        raise click.UsageError("--keep-alive-budget needs --keep-alive.")
    if merge_cache_keys and not optimize:
        raise click.UsageError("--merge-cache-keys needs --optimize.")
    if keep_alive and keep_alive_budget is None:
        keep_alive_budget = DEFAULT_BUDGET_USD
    settings = ProxySettings(
        upstream=Upstream(upstream),
        max_body_bytes=max_body_mb * 1_000_000,
        allowed_hosts=frozenset(name.lower() for name in (host, *allow_host) if name not in ("0.0.0.0", "::")),
        recording_path=record,
        rates_path=rates,
        optimizes=optimize,
        merges_cache_keys=merge_cache_keys,
        plan=load_plan(plan) if plan else None,
        keep_alive_budget=keep_alive_budget,
    )
    with open_listener(host, port) as listener:
        settings.upstream.check_not_listener(listener)
        if not is_loopback(host):
            click.echo("Warning: other machines can reach this proxy, which has no TLS or authentication.", err=True)
        for warning in list_plan_warnings(settings.plan, sends_pings=keep_alive) if settings.plan else ():
            click.echo(f"Warning: {warning}", err=True)
        sys.exit(asyncio.run(_run_proxy(settings, listener, child_command)))


async def _run_proxy(settings: ProxySettings, listener: socket.socket, child_command: Sequence[str]) -> int:
    """Return the exit code."""
    server, url, exit_code = ProxyServer(settings), get_listener_url(listener), 0
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    async with server.serve(listener):
        if child_command:
            environment = build_child_environment(os.environ, settings.upstream, url)
            exit_code = await run_command(child_command, environment, partial(start_standby, listener, settings))
        else:
            await run_until_signal(partial(click.echo, url))
    click.echo(server.ledger.render_summary().rstrip("\n"), err=True)
    return exit_code
