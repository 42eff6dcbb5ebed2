"""The ``bqr`` command: ``demo``, ``fit`` and ``predict``."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

import pandas as pd

from bqr import datasets
from bqr._data.files.folder import FOLDER_OPTIONS, read_folder
from bqr._data.files.options import Options
from bqr._data.files.reader import read_file
from bqr._data.variables import GAP_LEVEL
from bqr._engines.registry import METHODS
from bqr._fit import Fit, load
from bqr._lazy import is_lazy
from bqr._model import Model
from bqr._reports.arguments import check_probability
from bqr._reports.partitioned import response_columns
from bqr._runtime import replacing
from bqr._terms.parser import parse
from bqr._version import __version__

_OUTPUTS = ("summary.csv", "predictions.csv", "fit.nc", "fit.png")
_READING: dict[str, dict[str, Any]] = {
    "sep": {"help": "the character between columns"},
    "decimal": {"help": "the decimal mark: . or ,"},
    "dayfirst": {
        "action": argparse.BooleanOptionalAction,
        "help": "whether 01/02/2024 is the first of February",
    },
    "encoding": {"help": "the encoding of a text file (default: UTF-8)"},
    "sheet": {"help": "the name of a workbook's sheet"},
    "skip_rows": {"type": int, "metavar": "N", "help": "lines above the column names"},
    "missing": {"action": "append", "metavar": "TEXT", "help": "a spelling of a missing value"},
    "text": {"action": "append", "metavar": "COLUMN", "help": "a column to keep as labels"},
    "names": {"nargs": "+", "metavar": "NAME", "help": "a name for every column"},
    "flags": {"action": "append", "metavar": "MARK", "help": "a mark to drop from numbers, as *"},
    "censored": {
        "action": "append",
        "metavar": "COLUMN",
        "help": "a column with limits such as <0.5, for censored(COLUMN, COLUMN_status)",
    },
}
_SAMPLING = {
    "weights": "the column of frequency weights",
    "sampling_weights": "the column of a survey's weights",
    "cluster": "the column that labels groups of dependent rows, such as subjects",
    "serial": "the column of times along which the noise is correlated",
}
_KEYWORDS = "|".join([*_READING, *_SAMPLING])
# The library's remedies name its keywords, which are flags here.
_AS_FLAGS: dict[str, Any] = {
    r"column in \w+=:": "column",
    r"\bcolumns=": "the formula",
    r"dayfirst=True": "--dayfirst",
    r"\b(dayfirst|calibrate|discrete)=False": r"--no-\1",
    r"\bdiscrete=(True)?": "--discrete",
    r"\bbounds=\((\S+), (\S+)\)": r"--bounds=\1,\2",
    r"\blink='(\w+)'": r"--link \1",
    r"(?<!-)\b(bounds|link)=": r"--\1",
    r"\b(text|flags|censored)=\[('.+?')\]": lambda found: " ".join(
        f"--{found[1]} {item}" for item in re.split("(?<='), (?=')", found[2])
    ),
    rf"""\b({_KEYWORDS})=(?=(['"\d]?))""": lambda found: (
        f"--{found[1].replace('_', '-')}" + " " * len(found[2])
    ),
    r"\bskip_rows\b": "--skip-rows",
}
_PLAIN_NUMBER = r"-?(0|[1-9]\d*)(\.\d*[1-9])?"
_TYPED_LEVEL = re.compile(rf"{_PLAIN_NUMBER}|True|False|\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d.*")
_SPREADSHEET_FORMULA = re.compile(rf"(?!{_PLAIN_NUMBER}\Z)(\s*[-=+@]|\t)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            options = _parser().parse_args(arguments)
            options.run(options)
            sys.stdout.flush()
        except BrokenPipeError:
            # A reader such as head has left. Python would complain as it flushed again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (ValueError, TypeError, OSError) as error:
            _say("error", error)
            return 2
        except KeyboardInterrupt:
            return 130
    return 0


def _say(kind: str, message: object) -> None:
    line = re.sub(r"\s*\n\s*", " ", str(message))
    for keyword, flag in _AS_FLAGS.items():
        line = re.sub(keyword, flag, line)
    print(f"bqr: {kind}: {line}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bqr", description="Bayesian quantile regression with GPs.")
    parser.add_argument("--version", action="version", version=f"bqr {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{demo,fit,predict}")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        # With abbreviations, every later flag could break somebody's script.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "Fit the bundled motorcycle data.")
    fit = command("fit", _fit, "Fit quantile curves to a table.")
    fit.add_argument(
        "file",
        metavar="FILE",
        help="a text, Excel, Parquet or Feather file, or a folder of Parquet files",
    )
    fit.add_argument("formula", metavar="FORMULA", help='such as "y ~ gp(x)" or "y ~ .", in quotes')
    fit.add_argument(
        "--quantiles",
        type=float,
        nargs="+",
        default=[0.05, 0.5, 0.95],
        metavar="TAU",
        help="levels between 0 and 1 (default: 0.05 0.5 0.95)",
    )
    fit.add_argument(
        "--method",
        default="collapsed_vb",
        help=f"one of {', '.join(METHODS)} (default: %(default)s)",
    )
    fit.add_argument(
        "--no-calibrate",
        dest="calibrate",
        action="store_false",
        help="fit the paper's model, whose bands are too narrow",
    )
    for name, about in _SAMPLING.items():
        fit.add_argument(f"--{name.replace('_', '-')}", metavar="COLUMN", help=about)
    fit.add_argument(
        "--bounds",
        type=_bounds,
        default="auto",
        metavar="LOW,HIGH",
        help="the least and the greatest possible y, such as 0,1 or 0,inf, or none (default: auto)",
    )
    fit.add_argument(
        "--discrete",
        action=argparse.BooleanOptionalAction,
        help="whether y is a count or a short scale (default: read from the data)",
    )
    fit.add_argument(
        "--link",
        help="identity, log, logit or auto (default: auto with a . in FORMULA, or else identity)",
    )
    fit.add_argument(
        "--missing-inputs",
        choices=["drop", "keep"],
        help="what to do with rows that lack an input (default: keep with a . in FORMULA)",
    )
    fit.add_argument("--seed", type=int, help="makes the draws repeatable")
    predict = command("predict", _predict, "Print a saved fit's curves or intervals, as CSV.")
    predict.add_argument("fit", metavar="FIT", help="a saved fit, such as bqr-fit/fit.nc")
    predict.add_argument("file", metavar="FILE", help="a table of inputs, as for fit")
    predict.add_argument(
        "--interval",
        type=float,
        nargs="*",
        metavar="LEVEL",
        help="print an interval for y between two levels (default: the outer fitted ones)",
    )
    predict.add_argument(
        "--given",
        metavar="FILE",
        help="rows whose y is known, on which those of the same group, cluster or series depend",
    )

    for writer, folder in ((demo, "bqr-demo"), (fit, "bqr-fit")):
        about = "the folder for the results (default: %(default)s)"
        writer.add_argument("--out", type=Path, default=folder, metavar="DIR", help=about)
    for reader in (fit, predict):
        about = "the probability of the credible bands (default: %(default)s)"
        reader.add_argument("--ci-prob", type=float, default=0.95, metavar="P", help=about)
        group = reader.add_argument_group("reading FILE", "needed only if a message asks for one")
        for name, settings in _READING.items():
            group.add_argument(f"--{name.replace('_', '-')}", **settings)
    return parser


def _bounds(text: str) -> str | tuple[float, float]:
    try:
        low, high = map(float, ("-inf,inf" if text == "none" else text).split(","))
    except ValueError:
        if text == "auto":
            return text
        raise argparse.ArgumentTypeError(f"give two numbers, as in 0,inf; got {text!r}") from None
    return low, high


def _demo(options: argparse.Namespace) -> None:
    model = Model("accel ~ gp(times)", datasets.load("mcycle"), [0.1, 0.5, 0.9])
    with _folder(options.out) as folder:
        _report(model.fit(random_seed=0), folder, 0.95)


def _fit(options: argparse.Namespace) -> None:
    probability = check_probability(options.ci_prob, "--ci-prob")
    formula = parse(options.formula)
    sampling = {name: getattr(options, name) for name in _SAMPLING}
    expressions = [factor.expression for factor in (formula.response, *formula.inputs)]
    expressions += [formula.censoring.second] if formula.censoring else []
    columns = [name for expression in expressions for name in expression.columns()]
    source, out = (Path(path).expanduser() for path in (options.file, options.out))
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"The results would lie among the data in {source}. Choose another --out.")
    table = _read(options, None if formula.dot else [*columns, *sampling.values()])
    for name in _OUTPUTS:
        if (out / name).exists() and (out / name).samefile(source):
            raise ValueError(f"The results would replace {options.file}. Choose another --out.")
    with _folder(out) as folder:
        model = Model(
            options.formula,
            table,
            options.quantiles,
            calibrate=options.calibrate,
            bounds=options.bounds,
            discrete="auto" if options.discrete is None else options.discrete,
            link=options.link,
            missing=options.missing_inputs,
            **sampling,
        )
        _report(model.fit(options.method, random_seed=options.seed), folder, probability)


def _predict(options: argparse.Namespace) -> None:
    probability, fit = check_probability(options.ci_prob, "--ci-prob"), load(options.fit)
    design = fit._posterior.design
    # Labels such as 007 or A7 must not be read as numbers because the new file has only the 007.
    options.text = (options.text or []) + [
        factor.name
        for factor, variable in design.variables.items()
        if not all(_TYPED_LEVEL.fullmatch(k) or k == GAP_LEVEL for k in variable.levels)
    ]
    # With no column for a group, the prediction is for the population.
    labels, columns, given = (
        [factor.name for factor in design.groupings],
        design.input_columns,
        None,
    )
    if options.interval is not None and len(options.interval) not in (0, 2):
        raise ValueError("--interval takes two levels, such as 0.1 0.9, or none.")
    if options.given is not None:
        links = fit._posterior.dependent_on
        columns = list(dict.fromkeys([*columns, *links.values()]))
        if "cluster" in links and all(links["cluster"] != f.name for f in design.variables):
            # One file's labels must not be read as numbers while the other's are text.
            options.text.append(links["cluster"])
        of_given = argparse.Namespace(**vars(options) | {"file": options.given})
        given = _read(of_given, [*columns, *response_columns(design)], labels)
        given = given.compute() if is_lazy(given) else given
    table = _read(options, columns, labels)
    parts = (part.compute() for part in table.partitions) if is_lazy(table) else [table]
    for k, part in enumerate(parts):
        if options.interval is None:
            found = fit.predict(part, probability, given=given)
        else:
            found = fit.prediction_interval(part, *options.interval, given=given)
        _write_predictions(found, sys.stdout, header=not k)


def _read(
    options: argparse.Namespace, columns: list[str] | None, optional: Sequence[str] = ()
) -> Any:
    """Read only the columns that are used, so that the others can hold anything."""
    given = {name: value for name in _READING if (value := getattr(options, name)) is not None}
    path, reading = (
        Path(options.file).expanduser(),
        Options(**given, columns=columns, optional=optional),
    )
    if not path.is_dir():
        return read_file(path, reading)
    for name in given.keys() - FOLDER_OPTIONS:
        raise ValueError(
            f"{name}= does not apply to a folder, whose Parquet columns keep their stored types. "
            f"Leave it out."
        )
    return read_folder(path, reading)


@contextmanager
def _folder(path: Path) -> Iterator[Path]:
    """Make the folder before fitting, so that a bad one costs no work. A failure unmakes it."""
    path = path.expanduser()
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"Cannot make the folder {str(path)!r}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield path
    finally:
        with suppress(OSError):  # Only an empty folder is removed.
            for folder in made:
                folder.rmdir()


def _report(fit: Fit, folder: Path, probability: float) -> None:
    files, rows = [folder / name for name in _OUTPUTS], fit._rows_or_sample
    assert rows is not None
    *results, picture = files
    summary = fit.summary()
    with replacing(*results) as (summary_file, table_file, fit_file):
        fit.save(fit_file)
        summary.to_csv(summary_file)
        with table_file.open("w", encoding="utf-8", newline="") as stream:
            _write_predictions(fit.predict(rows.table, probability), stream)
        # An earlier fit's picture must not stay beside these, even if no new one gets drawn.
        picture.resolve().unlink(missing_ok=True)
    try:
        _draw(fit, picture, probability)
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"The fit is saved in {folder}, but has no picture. {error}") from error
    print(
        summary, *_ranking(fit), fit.diagnose(), f"Wrote {', '.join(map(str, files))}", sep="\n\n"
    )
    if not fit._record.rows:
        print(f"The predictions are at a sample of {len(rows.y):,} rows. bqr predict gives all.")


def _ranking(fit: Fit) -> list[str]:
    """Rank the terms of a formula that was found, by their importance at the middle quantile."""
    if fit._posterior.design.formula.dot is None or (table := fit.importance()).empty:
        return []
    table = table[table["tau"] == fit.quantiles[len(fit.quantiles) // 2]].nlargest(15, "mean")
    return [f"The most important terms:\n{table.to_string(index=False, float_format='%.3g')}"]


def _draw(fit: Fit, file: Path, probability: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    if fit._posterior.design.variables or len(fit.quantiles) == 1:
        fit.plot(ci_prob=probability, ax=figure.subplots())
    else:
        fit.plot_quantile_function(ci_prob=probability, ax=figure.subplots())
    with replacing(file) as (draft,):
        figure.savefig(draft, format="png", dpi=150)


def _write_predictions(table: pd.DataFrame, stream: TextIO, *, header: bool = True) -> None:
    """Write CSV in which a spreadsheet finds no formula."""
    for name, values in table.items():
        if values.dtype.kind == "O":
            table[name] = values.astype(object).map(_as_text)
    table.rename(columns=_as_text).to_csv(stream, header=header, index=False, lineterminator="\n")


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # csv can leave a lone carriage return unquoted, and it would start a row.
    text = re.sub(r"\r\n?", "\n", cell)
    return f"'{text}" if _SPREADSHEET_FORMULA.match(text) else text
