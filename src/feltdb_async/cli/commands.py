"""The root command. It adds `--token` to every subcommand, and reports a usage error as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from feltdb_async.cli import indexes, jobs, maintenance, records, serve, stores
from feltdb_async.cli.import_export import export_command, import_command
from feltdb_async.cli.runtime import TOKEN_META_KEY, escape_control_characters
from feltdb_async.errors import InvalidRequestError


class RootGroup(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        _add_token_option(cmd)
        super().add_command(cmd, name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _report_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _report_usage_errors(ctx):
            return super().invoke(ctx)


def _add_token_option(command: click.Command) -> None:
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _add_token_option(subcommand)
        return
    click.option(
        "--token",
        envvar="FELTDB_TOKEN",
        expose_value=False,
        callback=lambda context, option, token: context.meta.update({TOKEN_META_KEY: token}),
        help="For an http(s) target. Prefer FELTDB_TOKEN, which a process list does not show.",
    )(command)


@contextmanager
def _report_usage_errors(context: click.Context) -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f"See `{(error.ctx or context).command_path} --help`."
        click.echo(escape_control_characters(f"{InvalidRequestError.code}: {error.format_message()} {hint}"), err=True)
        context.exit(error.exit_code)


@click.group(cls=RootGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="feltdb-async")
def feltdb() -> None:
    """Inspect, import, export, back up and repair a store.

    TARGET is a directory, or a URL such as sqlite:///app.db.

    \b
        feltdb info ./data
        feltdb query ./data users --where age '>=' 18
        feltdb backup ./data ./backups/monday
    """


feltdb.add_command(maintenance.info)
feltdb.add_command(records.get)
feltdb.add_command(records.put)
feltdb.add_command(records.delete)
feltdb.add_command(records.query)
feltdb.add_command(records.watch)
feltdb.add_command(indexes.index)
feltdb.add_command(jobs.jobs)
feltdb.add_command(maintenance.verify)
feltdb.add_command(maintenance.compact)
feltdb.add_command(maintenance.reset_time)
feltdb.add_command(maintenance.backup)
feltdb.add_command(stores.dump_command)
feltdb.add_command(stores.restore_command)
feltdb.add_command(stores.copy_command)
feltdb.add_command(stores.salvage_command)
feltdb.add_command(serve.serve)
feltdb.add_command(serve.keys)
feltdb.add_command(import_command)
feltdb.add_command(export_command)
