"""The command line. It imports nothing heavy, so that --help answers at once."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from tropbench import __version__
from tropbench.errors import InputError, Unfinished, expanded

app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def _complete(context: typer.Context, args: list[str]) -> list[str]:
    from tropbench.runner.completion import completions

    return completions(context.info_name or "", list(context.params.get("overrides") or args))


Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False, autocompletion=_complete)
]
Multirun = Annotated[bool, typer.Option("-m", "--multirun", help="Sweep over comma-separated values.")]
Config = Annotated[str | None, typer.Option("--cfg", metavar="job", help="Print every setting and run nothing.")]

# Click leaves a paragraph unwrapped after \b.
_MODEL_KEYS = """\b
Groups:
  model=     lenet5 | modified_lenet5 | small_cnn | normed_cnn | wide_cnn
             | resnet18 | timm | custom
  top=       tropical | linear | asymmetric | maxout | none
  data=      mnist | fashion_mnist | kmnist | cifar10 | cifar100 | svhn | files
  objective= standard | pgd | trades | interval"""
_ATTACK_GROUPS = """
  gd=        facet | ddn | plain | altered | pgd | square | secant
  tau=       paper | constant | decay"""
_DETECTOR_GROUP = """
  detector=  all | denoising | profile | edge_count | edge_weight | max_node
             | average_node | wasserstein | denoised_margin | mahalanobis
             | logit_margin | feature_squeezing | nonzero_pixels"""
_COMMON_KEYS = "seed= out=DIR resume=true store=DIR device= checkpoint=PATH top.features="


def _epilog(groups: str, keys: str, *examples: str) -> str:
    listed = "".join(f"\n  tropbench {example}" for example in examples)
    return f"{groups}\n\n\b\nMain keys (--cfg job lists all):\n  {keys}\n\n\b\nExamples:{listed}"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tropbench {__version__}")
        raise typer.Exit


@app.callback(
    invoke_without_command=True,
    epilog=_epilog(
        _MODEL_KEYS + _ATTACK_GROUPS + _DETECTOR_GROUP,
        f"n= norm= eps= kappa= msp=\n  {_COMMON_KEYS}",
        "train model=lenet5 top=tropical",
        "attack gd=altered msp=10",
        "audit norm=linf eps=0.1 n=1000",
        "attack -m top=linear,tropical msp=1,10",
        "bisector --dim 6 --trials 1000",
    ),
)
def tropbench(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, attack and inspect image classifiers with a tropical last layer."""
    if not context.invoked_subcommand:
        print(context.get_help())


@app.command(
    epilog=_epilog(
        _MODEL_KEYS,
        f"train.epochs= train.rate= train.batch_size= objective.eps= data.path= model.factory=\n  {_COMMON_KEYS}",
        "train model=lenet5 top=tropical",
        "train model=small_cnn objective=pgd objective.norm=linf objective.eps=0.3",
        "train -m top=linear,tropical seed=0,1,2",
    )
)
def train(overrides: Overrides = None, multirun: Multirun = False, cfg: Config = None) -> None:
    """Train a classifier and keep its checkpoint."""
    _run("train", overrides, multirun, cfg)


@app.command(
    epilog=_epilog(
        _MODEL_KEYS + _ATTACK_GROUPS,
        f"n= norm=l2|linf|l1 eps= bits=8 kappa= msp= target=CLASS|random|all\n  gd.effort= shards=\n  {_COMMON_KEYS}",
        "attack gd=altered msp=10",
        "attack gd=altered tau=constant tau.value=0.5",
        "attack gd=facet gd.effort=4",
        "attack norm=linf eps=8/255 bits=8",
        "attack -m top=linear,tropical msp=1,10",
    )
)
def attack(overrides: Overrides = None, multirun: Multirun = False, cfg: Config = None) -> None:
    """Find the smallest changes that fool a classifier."""
    _run("attack", overrides, multirun, cfg)


@app.command(
    epilog=_epilog(
        _MODEL_KEYS,
        f"n= norm=l2|linf|l1 eps= radii=[0.5,1] twin=false\n  {_COMMON_KEYS}",
        "audit",
        "audit norm=linf eps=0.1 n=1000",
    )
)
def audit(overrides: Overrides = None, multirun: Multirun = False, cfg: Config = None) -> None:
    """Measure a classifier's clean and robust accuracy."""
    _run("audit", overrides, multirun, cfg)


@app.command(
    epilog=_epilog(
        _MODEL_KEYS,
        f"n= norm=linf|l2|l1 eps= radii=[0.1,0.2] effort=\n  {_COMMON_KEYS}",
        "certify",
        "certify objective=interval objective.eps=0.3 norm=linf eps=0.3",
    )
)
def certify(overrides: Overrides = None, multirun: Multirun = False, cfg: Config = None) -> None:
    """Prove radii within which no change fools a classifier."""
    _run("certify", overrides, multirun, cfg)


@app.command(
    epilog=_epilog(
        _MODEL_KEYS + _DETECTOR_GROUP,
        f"n= false_positive_rate= kappa= images=PATH\n  {_COMMON_KEYS}",
        "detect",
        "detect detector=edge_count kappa=3",
        "detect experiment=homology_paper",
    )
)
def detect(overrides: Overrides = None, multirun: Multirun = False, cfg: Config = None) -> None:
    """Detect adversarial images, with and without persistent homology."""
    _run("detect", overrides, multirun, cfg)


@app.command(
    epilog=_epilog(
        "",
        "dim= dims=[3,4] trials= point= start= descent=true checkpoint=PATH seed= out=DIR",
        "bisector --dim 6 --trials 1000",
        "bisector --point 1,2,0",
        "bisector -m dim=3,4,5",
    )
)
def bisector(
    overrides: Overrides = None,
    dim: Annotated[str | None, typer.Option(metavar="N", help="Number of coordinates: the paper's d+1.")] = None,
    trials: Annotated[str | None, typer.Option(metavar="N", help="Number of random points.")] = None,
    method: Annotated[str | None, typer.Option(metavar="NAME", help="lp counts by linear programming.")] = None,
    point: Annotated[str | None, typer.Option(metavar="X,Y,...", help="List the pieces of one bisector.")] = None,
    origin: Annotated[str | None, typer.Option(metavar="X,Y,...", help="Its first point, if not 0.")] = None,
    multirun: Multirun = False,
    cfg: Config = None,
) -> None:
    """Count, list and draw the pieces of tropical bisectors."""
    options = {"dim": dim, "trials": trials, "method": method, "point": point, "origin": origin}
    keys = [f"{key}={value}" for key, value in options.items() if value is not None]
    _run("bisector", [*keys, *(overrides or [])], multirun, cfg)


@app.command(
    epilog=_epilog(
        "",
        f"n= hydra/launcher=joblib\n  {_COMMON_KEYS}",
        "reproduce",
        "reproduce --table 2 --table 3",
        "reproduce --table 2 top.features=10",
    )
)
def reproduce(
    overrides: Overrides = None,
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="1, 2, 3, strong, seeds, robust, certified or detection. Default: all."),
    ] = None,
    multirun: Multirun = False,
    cfg: Config = None,
) -> None:
    """Make the papers' tables, with their figures beside ours."""
    tables = [f"tables=[{','.join(table)}]"] if table else []
    _run("reproduce", [*tables, *(overrides or [])], multirun, cfg)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, or any folder that holds runs.")],
) -> None:
    """List saved runs, and turn them into one self-contained HTML page."""
    from tropbench.report.page import overview, write_page
    from tropbench.report.rows import runs_in
    from tropbench.runner.console import show_tables

    runs = runs_in(folder := expanded(folder))
    page = write_page(folder, runs)
    show_tables([overview(runs)] if runs[0].folder != "." else [])
    print(page)


def _run(command: str, overrides: list[str] | None, multirun: bool, cfg: str | None) -> None:
    from tropbench.runner import run_command

    run_command(command, overrides or [], multirun, cfg)


def main(arguments: list[str] | None = None) -> int:
    """Exit status: 0 done, 2 bad input, 1 anything else."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # Closed by the caller.
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Not every encoding has κ.
    try:
        status = app(arguments, prog_name="tropbench", standalone_mode=False)
    except InputError as error:
        return _complain(str(error), 2)
    except typer.TyperException as error:
        return _complain(error.format_message(), 2)
    except (OSError, Unfinished) as error:
        return _complain(str(error), 1)
    return status or 0


def _complain(message: str, status: int) -> int:
    print(f"tropbench: {' '.join(message.split())}", file=sys.stderr)
    return status
