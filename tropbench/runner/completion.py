"""What the shell offers after a command: the groups, and their options."""

import yaml

from tropbench.runner.compose import CONF, options, recipe_command


def completions(command: str, words: list[str]) -> list[str]:
    defaults = yaml.safe_load((CONF / f"{command}.yaml").read_bytes()).get("defaults", [])
    groups = [key.partition("@")[0] for entry in defaults if isinstance(entry, dict) for key in entry]
    offers: dict[str, list[str]] = {group: options(group) for group in groups}
    if "experiment" in offers:
        offers["experiment"] = [name for name in offers["experiment"] if recipe_command(name) in ("", command)]
    offers["hydra/launcher"] = ["joblib", *options("cluster")]
    # bash breaks a word at its "=", and replaces only what follows that.
    group = next((word for word in reversed(words[-2:]) if word != "="), "")
    return offers.get(group) or [f"{group}={option}" for group, own in offers.items() for option in own]
