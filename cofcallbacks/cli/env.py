from cofcallbacks.cli.options import AsJson, print_json


def env(as_json: AsJson = False) -> None:
    """Print the environment report."""
    from cofcallbacks.env_report.report import full_environment, print_env

    if as_json:
        print_json(full_environment())
    else:
        print_env()
