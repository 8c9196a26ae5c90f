"""From a file's bytes to a ModelProto, or to the name of what the file is instead."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import IO

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import Tokens, wire
from onnx_preflight.storage.tensors import ByteRange, SourceFile

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
TOO_DEEP = f"its subgraphs are nested deeper than the limit of {wire.MAX_NESTING}; flatten them"

# How files start that users mistake for a model.
_LOOKALIKES = {
    rb"\Z": "the file is empty; download or export the model again",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model; run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|(html|head|body)[\s>])": (
        "it is an HTML page, not a model; download the raw file and not the page that shows it"
    ),
    rb"....ORTM": "it is in ONNX Runtime's .ort format; give the .onnx file that it was made from",
    rb"....\0\0\0\0\{": "it is a safetensors file, which has weights but no graph; export to ONNX",
    rb"PK\x03\x04": "it is a zip archive or a PyTorch checkpoint; unpack it or export it to ONNX",
    rb"\x1f\x8b": "it is a gzip archive; unpack it",
    rb"GGUF": "it is a GGUF file; export the model to ONNX",
    rb"....TFL3": "it is a TensorFlow Lite model; convert it to ONNX",
}
_HEAD_BYTES = 4096
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# The first bytes of a ModelProto's fields.
_IR_VERSION_KEY = 0x08
_MODEL_KEYS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
# Strings and comments match too, so that the brackets inside them do not count.
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"|#[^\n]*|(?P<opening>[{(])|(?P<closing>[})])')
_MAX_BRACKET_DEPTH = wire.MAX_NESTING + 3  # the main graph, and a signature in the innermost one


def parse(path: Path, tokens: Tokens[ByteRange]) -> onnx.ModelProto:
    """The model in a file, with a token for the data of each large inline tensor."""
    source = SourceFile(path)
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        for pattern, meaning in _LOOKALIKES.items():
            if re.match(pattern, head, re.DOTALL):
                raise InputError(meaning)
        if _is_text(head, path):
            return _parse_text(head + file.read())
        try:
            return _parse_binary(file, source, tokens)
        except wire.TooDeep:
            raise InputError(TOO_DEEP) from None
        except wire.Malformed as error:
            if head[0] != _IR_VERSION_KEY:  # every writer starts with the IR version
                raise InputError("it is not an ONNX model, in binary or in text") from None
            fault = "truncated" if isinstance(error, wire.Truncated) else "corrupt"
            raise InputError(f"the file is {fault}; download or export the model again") from None


def may_be_model(path: Path) -> bool:
    """A quick test that spares most other files a parse."""
    head = _head(path)
    if not head:
        return False
    return head[0] in _MODEL_KEYS or _is_text(head, path)


def starts_like_a_model(path: Path) -> bool:
    """Whether a file opens as every binary model does: its IR version, then another field."""
    return bool(re.match(rb"\x08[\x03-\x1f][%s]" % _MODEL_KEYS, _head(path)))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _parse_binary(
    file: IO[bytes], source: SourceFile, tokens: Tokens[ByteRange]
) -> onnx.ModelProto:
    rest = wire.lift(file, lambda offset, length: tokens.add(ByteRange(source, offset, length)))
    try:
        return onnx.ModelProto.FromString(rest)
    except (DecodeError, UnicodeDecodeError):
        # Protobuf gives no reason. A scan of every field raises the exact one, if it finds any.
        wire.lift(file, lambda offset, length: b"", smallest=0)
        raise wire.Malformed from None


def _is_text(head: bytes, path: Path) -> bool:
    if head.startswith(_UTF16_MARKS) or re.match(rb"(\xef\xbb\xbf)?\s*<\s*ir_version", head):
        return True
    if re.search(rb"[\0-\x08]", head):  # text has these codes only in names, after that header
        return False
    return path.suffix.lower() in TEXT_SUFFIXES or bool(re.search(rb"=>|<\s*ir_version", head))


def _parse_text(data: bytes) -> onnx.ModelProto:
    encoding = "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise InputError("it is not valid ONNX text; save it as UTF-8") from None
    if text.partition("\n")[0].endswith("\r"):  # in any other file, CRLF is part of a name
        text = text.replace("\r\n", "\n")
    _check_nesting(text)
    try:
        return onnx.parser.parse_model(text)
    except DecodeError:
        raise InputError(TOO_DEEP) from None
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"it is not valid ONNX text: {_parser_complaint(error)}") from None


def _check_nesting(text: str) -> None:
    """ONNX's text parser recurses without a limit, and would overflow the stack."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match["opening"]:
            depth += 1
        elif match["closing"]:
            depth -= 1
        if depth > _MAX_BRACKET_DEPTH:
            raise InputError(TOO_DEEP)


def _parser_complaint(error: Exception) -> str:
    """The parser's message on one short line, without its quote from the file."""
    reason = error.args[0]
    text = reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)
    lines = [line for line in text.splitlines() if not line.startswith("Error context")]
    return " ".join(lines)[:300]
