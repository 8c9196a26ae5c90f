"""`rewrite`, `check` and `verify`, for each model of a folder in turn."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from onnx_preflight import storage
from onnx_preflight.errors import BUG_STATUS, InputError, PreflightError
from onnx_preflight.folders.keywords import Keywords, keywords_by_model
from onnx_preflight.folders.listing import FolderListing
from onnx_preflight.folders.plan import FolderPlan
from onnx_preflight.folders.report import FolderReport, ModelResult

_Command = Callable[..., Any]  # of one model; it returns a report
_Progress = Callable[[str, int, int], None]
F = TypeVar("F", bound=_Command)


def _for_folders(each: Callable[..., FolderReport[Any]]) -> Callable[[F], F]:
    """A decorator that hands over to `each` if the first argument is a folder."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)

        @functools.wraps(command)
        def dispatch(*args: object, **kwargs: object) -> object:
            bound = signature.bind(*args, **kwargs)
            if not _is_folder(bound.args[0]):
                return command(*args, **kwargs)
            keywords = {key: _reusable(value) for key, value in bound.kwargs.items()}
            return each(command, *bound.args, keywords=keywords)

        # The declared result stays that of one model, or every typed caller would have to narrow.
        return cast(F, dispatch)

    return decorate


def _check(check: _Command, folder: str, *, keywords: Keywords) -> FolderReport[Any]:
    listing = FolderListing.of(Path(folder))

    def run(name: str, keywords: Keywords) -> ModelResult[Any]:
        report = check(listing.folder / name, **keywords)
        return ModelResult(0 if report.ok else 1, report)

    return _run_each(listing, keywords, run)


def _verify(verify: _Command, a: str, b: str, *, keywords: Keywords) -> FolderReport[Any]:
    if not _is_folder(b):
        raise InputError(f"{a} is a folder and B is not; give two folders, or two models")
    originals = FolderListing.of(Path(a), without=Path(b))
    others = FolderListing.of(Path(b), without=Path(a))

    def run(name: str, keywords: Keywords) -> ModelResult[Any]:
        report = verify(originals.folder / name, others.folder / name, **keywords)
        return ModelResult(report.exit_status, report)

    report = _run_each(originals, keywords, run)
    for name in others.models:
        if name not in report.models:
            report.skipped[name] = f"{a} has no such model to compare it with"
    return report


def _rewrite(
    rewrite: _Command, source: str, output: str, *, keywords: Keywords
) -> FolderReport[Any]:
    if not os.fspath(output):  # an unset shell variable, which a Path would take for "."
        raise InputError("the output has an empty name; give a folder")
    target = Path(output)
    listing = FolderListing.of(Path(source), without=target)
    _check_data_file(listing, keywords.get("data_file"))
    plan = FolderPlan.of(listing, target)
    folder = listing.folder

    def run(name: str, keywords: Keywords) -> ModelResult[Any]:
        if name in plan.linked:
            raise InputError(
                f"{folder / name} or its data file is a link that leads out of the folder; "
                "give that model by itself, or put the file in the link's place"
            )
        if progress := keywords.get("progress"):
            keywords["progress"] = functools.partial(_name_the_model, progress, name)
        report = rewrite(folder / name, target / name, **keywords)
        storage.mark(target / name)
        return ModelResult(report.exit_status, report)

    with storage.protecting(target), _folders_for([*plan.models, *plan.copies], folder, target):
        chosen = FolderListing(folder, plan.models, skipped=plan.skipped)
        report = _run_each(chosen, keywords, run)
        if any(result.error is None for result in report.models.values()):
            _copy_others(plan, folder, target, report)
    return report


def _copy_others(plan: FolderPlan, folder: Path, target: Path, report: FolderReport[Any]) -> None:
    results = (result.report for result in report.models.values() if result.report is not None)
    written = {file for result in results for file in result.files}
    names = sorted([*plan.copies, *plan.separated], key=lambda name: name.endswith(".json"))
    with storage.searching_once() as search_again:
        for name in names:
            try:
                if target / name in written:
                    raise InputError(f"cannot copy {folder / name}: a new data file has its name")
                if name in plan.separated:
                    storage.save(storage.load(folder / name), target / name)
                    search_again()
                else:
                    storage.copy_file(folder / name, target / name)
                report.copied.append(name)
            except InputError as error:
                report.not_copied[name] = str(error)
    for name in plan.models if plan.copies else ():
        if (target / name).exists():
            storage.update_count(target / name)  # the copied config counts the input's files


@contextmanager
def _folders_for(names: list[str], source: Path, target: Path) -> Iterator[None]:
    """Make the output's folders as private as the input's. Those that stay empty go again."""
    needed = {parent for name in names for parent in (target / name).absolute().parents}
    missing = sorted(path for path in needed if not os.path.lexists(path))
    try:
        for inner in sorted({parent for name in names for parent in Path(name).parents}):
            if not os.path.lexists(target / inner):
                storage.make_folder(source / inner, target / inner)
        yield
    finally:
        for path in reversed(missing):
            with suppress(OSError):
                path.rmdir()


checks_folders = _for_folders(_check)
verifies_folders = _for_folders(_verify)
rewrites_folders = _for_folders(_rewrite)


def _run_each(
    listing: FolderListing, keywords: Keywords, run: Callable[[str, Keywords], ModelResult[Any]]
) -> FolderReport[Any]:
    listing.require_models()
    own_keywords = keywords_by_model(listing, keywords)
    results: dict[str, ModelResult[Any]] = {}
    for name in listing.models:
        try:
            results[name] = run(name, own_keywords[name])
        except PreflightError as error:
            rejected = getattr(error, "rewrite_report", None)
            results[name] = ModelResult(error.exit_status, rejected, error)
        except Exception as error:  # a bug that one model meets need not cost the others
            results[name] = ModelResult(BUG_STATUS, error=error)

    errors = [result.error for result in results.values()]
    if len(errors) > 1 and isinstance(errors[0], InputError) and len(set(map(str, errors))) == 1:
        raise errors[0]  # the fault is in an option, and not in the models
    return FolderReport(dict(sorted(results.items())), skipped=listing.skipped)


def _check_data_file(listing: FolderListing, name: str | None) -> None:
    folders = {Path(model).parent for model in listing.models}
    if name and storage.MODEL_PLACEHOLDER not in str(name) and len(folders) < len(listing.models):
        raise InputError(
            f"several models cannot share the data file {name}; put {storage.MODEL_PLACEHOLDER} "
            f"where each one's file name goes, as in {storage.MODEL_PLACEHOLDER}_data"
        )


def _reusable(value: object) -> object:
    return list(value) if isinstance(value, Iterator) else value


def _is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def _name_the_model(progress: _Progress, name: str, step: str, done: int, total: int) -> None:
    progress(f"{name}: {step}", done, total)
