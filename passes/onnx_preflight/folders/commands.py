"""`rewrite`, `check` and `verify`, for each model of a folder in turn."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from onnx_preflight import storage
from onnx_preflight.errors import BUG_STATUS, InputError, PreflightError
from onnx_preflight.folders.contents import Contents
from onnx_preflight.folders.keywords import Keywords, keywords_by_model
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
    contents = Contents.of(Path(folder))

    def run(name: str, keywords: Keywords) -> ModelResult[Any]:
        report = check(contents.folder / name, **keywords)
        return ModelResult(0 if report.ok else 1, report)

    return _run_each(contents, keywords, run)


def _verify(verify: _Command, a: str, b: str, *, keywords: Keywords) -> FolderReport[Any]:
    if not _is_folder(b):
        raise InputError(f"{a} is a folder and B is not; give two folders, or two models")
    originals = Contents.of(Path(a), without=Path(b))
    others = Contents.of(Path(b), without=Path(a))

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
    contents = Contents.of(Path(source), without=target)
    in_place = storage.is_one_of(target, [source])
    _check_data_file(contents, keywords.get("data_file"))
    if not in_place:
        _check_output(contents, target)
    files = [] if in_place else contents.files_to_copy()

    def run(name: str, keywords: Keywords) -> ModelResult[Any]:
        if progress := keywords.get("progress"):
            keywords["progress"] = functools.partial(_name_the_model, progress, name)
        return ModelResult(0, rewrite(contents.folder / name, target / name, **keywords))

    report = _run_each(contents, keywords, run)
    if any(result.error is None for result in report.models.values()):
        for name in files:
            try:
                storage.copy_file(contents.folder / name, target / name)
                report.copied.append(name)
            except InputError as error:
                report.not_copied[name] = str(error)
    return report


checks_folders = _for_folders(_check)
verifies_folders = _for_folders(_verify)
rewrites_folders = _for_folders(_rewrite)


def _run_each(
    contents: Contents, keywords: Keywords, run: Callable[[str, Keywords], ModelResult[Any]]
) -> FolderReport[Any]:
    contents.require_models()
    own_keywords = keywords_by_model(contents, keywords)
    results: dict[str, ModelResult[Any]] = {}
    # Links go first, since in place the model that one leads to is about to change.
    for name in sorted(contents.models, key=lambda name: not (contents.folder / name).is_symlink()):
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
    return FolderReport(dict(sorted(results.items())), skipped=contents.skipped)


def _check_output(contents: Contents, target: Path) -> None:
    looks_like_a_model = target.suffix.lower() in storage.MODEL_SUFFIXES
    if not target.is_dir() and (os.path.lexists(target) or looks_like_a_model):
        raise InputError(f"cannot write {target}: the input is a folder, so give a folder")
    # Only the folders are resolved: a link in the output is replaced, and its target stays.
    names = [*contents.models, *contents.others]
    inputs = {_entry(contents.folder / name) for name in names}
    inputs |= {Path(os.path.realpath(contents.folder / name)) for name in names}
    for name in names:
        if _entry(target / name) in inputs:
            raise InputError(
                f"cannot write {target / name}: it is a file of the input; pick another folder"
            )


def _check_data_file(contents: Contents, name: str | None) -> None:
    folders = {Path(model).parent for model in contents.models}
    if name and storage.MODEL_PLACEHOLDER not in str(name) and len(folders) < len(contents.models):
        raise InputError(
            f"several models cannot share the data file {name}; put {storage.MODEL_PLACEHOLDER} "
            f"where each one's file name goes, as in {storage.MODEL_PLACEHOLDER}_data"
        )


def _reusable(value: object) -> object:
    return list(value) if isinstance(value, Iterator) else value


def _entry(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def _name_the_model(progress: _Progress, name: str, step: str, done: int, total: int) -> None:
    progress(f"{name}: {step}", done, total)
